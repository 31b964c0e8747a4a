"""Settling a request: the model, the plan and the records, before any file is written."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from graphport._assets import assets_on_demand
from graphport._errors import RequestError
from graphport._limits import limit_tensors
from graphport._pipeline import choose, precision
from graphport._pipeline.graph import Recipe
from graphport._predictor import bind
from graphport._progress import note, stage
from graphport._registry import Registry
from graphport._requests import refuse_unread, stored_options
from graphport.plugin._adapter import Adapter
from graphport.plugin._data import Capabilities, Conversion, Plan, Source
from graphport.plugin._options import ConvertOptions, Request
from graphport.plugin._precision import Reducer
from graphport.plugin._records import Backend, Contract, Loader, Pass, Postprocessor, Record, Task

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
        model = loader.load(source, request)
    with stage("request"):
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
            earlier = model.bundle.manifest.precision
            if earlier != "fp32" and "precision" not in request.given and capabilities is None:
                note(
                    f"The source is {earlier}, and this starts again from its FP32 network. "
                    f"For {earlier}, give --precision {earlier} and its inputs."
                )
        backends: Sequence[Backend] = ()
        reducer = None
        if capabilities is None:
            backends = choose.named_backends(registry, names)
            request = precision.with_default(request, backends)
            choose.require_able(backends, request)
            capabilities = choose.shared_capabilities(backends, request)
            reducer = precision.choose_reducer(registry, task, request, capabilities)
        plan = task.plan(model, request, options.batch or model.batch, capabilities)
        _limit_inputs(plan)
        if backends and plan.axes and not capabilities.dynamic_shapes:
            raise RequestError(
                "The backend takes fixed shapes only, and these would vary: "
                f"{', '.join(plan.axes)}.",
                "Ask for one size and one batch, and leave out what makes another axis vary.",
            )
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


def _limit_inputs(plan: Plan) -> None:
    longest = {name: max(axis.traced, *axis.others, 1) for name, axis in plan.axes.items()}
    for spec in plan.inputs:
        shape = spec.shape_at(longest)
        size = math.prod(shape) * np.dtype(spec.dtype).itemsize
        limit_tensors(size, f"The input {spec.name} {list(shape)}")
