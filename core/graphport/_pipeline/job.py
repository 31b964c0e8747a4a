"""Settling a request: the model, the plan and the records, before any file is written."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from graphport._assets import assets_on_demand
from graphport._bundle.verdict import refuse_assumptions
from graphport._errors import RequestError
from graphport._limits import limit_tensors
from graphport._pipeline import choose, precision
from graphport._pipeline.graph import Recipe
from graphport._predictor import bind
from graphport._progress import stage
from graphport._registry import Registry
from graphport._requests import refuse_unread, stored_options
from graphport._scratch.workspace import scratch_folder
from graphport._text import read_text
from graphport.plugin._adapter import Adapter
from graphport.plugin._data import Capabilities, Conversion, Model, Plan, Source
from graphport.plugin._options import ConvertOptions, Request, SourceOptions
from graphport.plugin._precision import Reducer
from graphport.plugin._records import (
    Artifact,
    Backend,
    Contract,
    Loader,
    Pass,
    Postprocessor,
    Record,
    Task,
)

DEFAULT_OPSET = 17


@dataclass(frozen=True)
class Job:
    registry: Registry
    source: Source
    loader: Loader
    task: Task
    adapter: Adapter
    recipe: Recipe
    backends: Sequence[Backend]
    conversion: Conversion
    #: None if the graph stays in FP32.
    reducer: Reducer | None

    @property
    def records(self) -> list[Record]:
        recipe = self.recipe
        steps = [recipe.exporter, *recipe.postprocessors, *recipe.passes]
        optional = filter(None, [self.reducer, recipe.contract])
        return [self.loader, self.task, *steps, *optional, *self.backends]


def settle(
    registry: Registry,
    source: Source,
    request: Request,
    contract: Contract | None,
    cleanup: ExitStack,
    *,
    capabilities: Capabilities | None = None,
) -> Job:
    """Given ``capabilities``, the job ends at the plan: it has no backend, and stays in FP32."""
    options = request.read(ConvertOptions)
    with stage("load"):
        loader = choose.choose_loader(registry, source, options.loader)
    with stage("request"):
        for name in options.backend:  # before the wait for a framework
            registry.get(Backend, name)
    with stage("load", loader.name):
        cleanup.enter_context(loader.context())
        model = loader.load(source, request)
    with stage("request"):
        stated = request.read(SourceOptions)
        if not stated.accept_assumptions:
            refuse_assumptions(model.assumptions)
        model = _relabelled(model, stated.labels)
        if contract and contract.options_for:
            request = replace(request, given={**contract.options_for(model), **request.given})
            options = request.read(ConvertOptions)
        task = registry.get(Task, model.task)
        names = options.backend
        if model.bundle and model.bundle.failed:
            raise RequestError(
                f"{model.bundle.path} has failed verification, and cannot be a source.",
                "Convert the original source.",
            )
        if model.bundle:
            bind(task, model.bundle, Request())
            stored = model.bundle.manifest.backends
            names = names or tuple(info.name for info in stored)
            kept = [stored_options(registry, info, request) for info in stored]
            request = replace(request, inherited={k: v for each in kept for k, v in each.items()})
        backends: Sequence[Backend] = ()
        reducer = None
        if capabilities is None:
            backends = choose.named_backends(registry, names)
            request = precision.with_default(request, model, backends)
            choose.require_able(backends, request, model)
            capabilities = choose.shared_capabilities(backends, request)
            reducer = precision.choose_reducer(registry, task, model, request, capabilities)
        plan = task.plan(model, request, options.batch or model.batch, capabilities)
        _limit_inputs(plan)
        if backends and plan.axes and not capabilities.dynamic_shapes:
            raise RequestError(
                "The backend takes fixed shapes only, and these would vary: "
                f"{', '.join(plan.axes)}.",
                "Ask for one size and one batch, and leave out what makes another axis vary.",
            )
        for check_plan in filter(None, (backend.check_plan for backend in backends)):
            check_plan(plan, request)
        usual_opset = min(
            capabilities.usual_opset or DEFAULT_OPSET, capabilities.max_opset or DEFAULT_OPSET
        )
        conversion = Conversion(
            request=request,
            model=model,
            plan=plan,
            opset=precision.opset_for(
                reducer, request, options.opset or model.opset or usual_opset
            ),
            capabilities=capabilities,
        )
        recipe = Recipe(
            choose.choose_exporter(registry, model, options.exporter),
            choose.choose_steps(registry, Postprocessor, conversion),
            choose.choose_steps(registry, Pass, conversion),
            contract,
            partial(_loads, registry),
        )
        adapter = task.adapter(plan.description, model.labels, Request())
        adapter.use_assets(assets_on_demand(conversion))
        job = Job(registry, source, loader, task, adapter, recipe, backends, conversion, reducer)
        if backends:
            precision.refuse_idle_options(registry, job.records, conversion)
        refuse_unread(
            request, "convert", job.records, f"this source (loader {loader.name}, task {task.name})"
        )
    return job


def _loads(registry: Registry, graph: onnx.ModelProto) -> bool:
    with scratch_folder() as folder:
        model = folder / "model.onnx"
        model.write_bytes(graph.SerializeToString())
        try:
            choose.stand_in_backend(registry).open(Artifact(model, folder), Request()).close()
        except MemoryError:
            raise
        except Exception:  # each runtime has errors of its own
            return False
    return True


def _relabelled(model: Model, given: Path | tuple[str, ...] | None) -> Model:
    if not given:
        return model
    labels = given
    if isinstance(labels, Path):
        labels = tuple(filter(None, map(str.strip, read_text(labels).split("\n"))))
    if not model.labels:
        raise RequestError("--labels does not apply: this model has no classes.", "Leave it out.")
    if len(labels) != len(model.labels):
        raise RequestError(
            f"There are {len(labels)} labels, and the model has {len(model.labels)} classes.",
            "Give a name for each class, in the model's order.",
        )
    return replace(model, labels=labels)


def _limit_inputs(plan: Plan) -> None:
    longest = {name: max(axis.traced, *axis.others, 1) for name, axis in plan.axes.items()}
    for spec in plan.inputs:
        shape = spec.shape_at(longest)
        size = math.prod(shape) * np.dtype(spec.dtype).itemsize
        limit_tensors(size, f"The input {spec.name} {list(shape)}")
