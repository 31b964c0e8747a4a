"""From a request to a job: the loaded model, its plan and its records."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np

from graphport._api.backends import Backend
from graphport._api.data import Capabilities, Conversion, FileLayout, Model, Plan, Source
from graphport._api.records import (
    Claim,
    Contract,
    Exporter,
    GraphStep,
    Loader,
    Pass,
    Postprocessor,
    Reducer,
    Task,
)
from graphport._api.registry import Registry, stored_options
from graphport._api.stages import Cache, CacheSession, ConversionJob, PrecisionSearch, Reporter
from graphport._options import ConvertOptions, Request, SourceOptions
from graphport._predictor import adapter_of
from graphport._support.files import limit_tensors
from graphport._support.install import install_line
from graphport._support.messages import GraphportError, RequestError, UnavailableError, note, stage

_DEFAULT_OPSET = 17
Defaultable = TypeVar("Defaultable", Backend, Exporter)
Step = TypeVar("Step", bound=GraphStep)


@contextmanager
def resolve(
    registry: Registry,
    source: Source,
    request: Request,
    workspace: Path,
    contract: Contract | None = None,
    layout: FileLayout | None = None,
    cache: CacheSession | None = None,
    capabilities: Capabilities | None = None,
) -> Iterator[ConversionJob]:
    """Load ``source``, and give the job that ``request`` means. The model lasts for the block.

    With ``capabilities``, the job is for its plan alone, and has no backend. The other arguments
    become the job's fields.
    """
    with stage("load"):
        loader = choose_loader(registry, source, request.read(SourceOptions).loader, request)
    with stage("request"):  # before the wait for a framework
        named = [registry.get(Backend, name) for name in request.read(ConvertOptions).backend]
        skipped = [registry.get(Pass, name) for name in request.read(ConvertOptions).skip_pass]
    with ExitStack() as stack:
        with stage("load", loader.name, slow=True):
            stack.enter_context(loader.context())
            model = loader.load(source, request)
        with stage("request"):
            model = _accepted(model, request.read(SourceOptions))
            task = registry.get(Task, model.task)
            request = _with_defaults(registry, task, model, request, contract)
            backends: Sequence[Backend] = ()
            if capabilities is None:
                stored = model.bundle.manifest.backends if model.bundle else ()
                backends = choose_backends(registry, [each.name for each in named or stored])
                request = _with_precision(request, model, backends)
                capabilities = _shared_capabilities(backends, request, model)
            asked = request.read(ConvertOptions)
            reduces = backends and asked.precision != model.precision and not capabilities.quantizes
            reducer = registry.get(Reducer, asked.precision) if reduces else None
            conversion = Conversion(
                request=request,
                model=model,
                plan=_plan(task, model, request, capabilities, backends),
                opset=_opset(asked, model, capabilities, reducer),
                capabilities=capabilities,
            )
            exporter = _choose_exporter(registry, model, asked.exporter)
            postprocessors = _choose_steps(registry, Postprocessor, conversion)
            passes = [p for p in _choose_steps(registry, Pass, conversion) if p not in skipped]
            adapter = task.adapter(conversion.plan.description, model.labels, Request())
            adapter.use_assets(partial(asset_file, conversion, workspace))
            records = [loader, task, exporter, *postprocessors, *passes, *backends]
            records += [*filter(None, [reducer, contract]), *registry.all(PrecisionSearch)]
            records += [*registry.all(Cache), *([] if layout else registry.all(Reporter))]
            subject = f"this source (loader {loader.name}, task {task.name})"
            # The search refuses the other reducers' options itself, and says why.
            reducers = registry.all(Reducer) if registry.all(PrecisionSearch) else []
            registry.refuse_unread(request, "convert", [*records, *reducers], subject)
        yield ConversionJob(
            registry=registry,
            source=source,
            conversion=conversion,
            loader=loader,
            task=task,
            adapter=adapter,
            exporter=exporter,
            network_steps=[step for step in passes if step.scope == "network"],
            graph_steps=[*postprocessors, *(step for step in passes if step.scope == "graph")],
            contract=contract,
            backends=backends,
            reducer=reducer,
            records=records,
            layout=layout,
            workspace=workspace,
            cache=cache,
        )


def asset_file(conversion: Conversion, workspace: Path, name: str) -> Path:
    """One of ``Model.assets``, which is written when it is first asked for."""
    write, path = conversion.model.assets[name], workspace / "assets" / name
    if not path.exists():
        with stage("write", name):
            path.parent.mkdir(parents=True, exist_ok=True)
            write(path, conversion)
    return path


def choose_loader(
    registry: Registry, source: Source, name: str | None, request: Request | None = None
) -> Loader:
    """The loader of that ``name``, or else the one of ``registry`` that knows ``source`` best.

    The options of ``request`` may describe the source.
    """
    if name:
        return registry.get(Loader, name)
    claims: list[tuple[Claim, Loader]] = []
    objections: list[GraphportError] = []
    for loader in registry.all(Loader):
        try:
            with stage("recognise", loader.name):
                described = loader.claim_with(source, request or Request())
                claims.append((max(described, loader.claim(source)), loader))
        except GraphportError as error:  # another loader may still know the source
            objections.append(error)
    best = max((claim for claim, _ in claims), default=Claim.NONE)
    if best is Claim.NONE:
        # A diagnosis of the file says more than a loader's own fault.
        if diagnosis := next((e for e in objections if isinstance(e, RequestError)), None):
            diagnosis.stage = "load"
            raise diagnosis
        raise _unknown_source(registry, source, objections)
    names = list(dict.fromkeys(loader.name for claim, loader in claims if claim is best))
    if len(names) > 1:
        cause = f"The loaders {' and '.join(names)} both know {source.text}."
        raise RequestError(cause, "Pick one with --loader.")
    return registry.get(Loader, names[0])


def _unknown_source(
    registry: Registry, source: Source, faults: Sequence[GraphportError]
) -> RequestError:
    for identify in filter(None, (each.identify for each in registry.all(Reporter))):
        if not faults and (error := identify(registry, source)):
            return RequestError(error.cause, error.fix + registry.broken_hint())
    exists = source.path or source.value is not None
    lines = [f"{'' if exists else 'Check the path. '}These loaders are installed:"]
    lines += [f"  {loader.name}: {loader.summary}" for loader in registry.all(Loader)] or ["  none"]
    lines += [f"Could not ask {fault.stage}: {fault.cause}" for fault in faults]
    if missing := registry.missing_extras():
        lines.append(f"For a NAME among {', '.join(missing)}: {install_line('NAME')}")
    absent = f"There is no file or folder {source.text}, and no installed loader knows that name."
    cause = f"No installed loader knows {source.text}." if exists else absent
    return RequestError(cause, "\n".join(lines) + registry.broken_hint())


def _accepted(model: Model, stated: SourceOptions) -> Model:
    """The model with the user's labels, unless it rests on guesses or on failed work."""
    if model.assumptions and not stated.accept_assumptions:
        guesses = "".join(f"\n  {each}" for each in model.assumptions)
        fixes = " ".join(dict.fromkeys(each.fix for each in model.assumptions))
        raise RequestError(
            "The source does not state these settings. They change the results, and verification "
            f"cannot check them. The guesses are:{guesses}",
            f"{fixes} If the guesses are right, add --accept-assumptions.",
        )
    if model.bundle and model.bundle.failed:
        cause = f"{model.bundle.path} has failed verification, and cannot be a source."
        raise RequestError(cause, "Convert the original source.")
    if not stated.labels:
        return model
    labels = stated.class_names()
    if not model.labels:
        raise RequestError("--labels does not apply: this model has no classes.", "Leave it out.")
    if len(labels) != len(model.labels):
        cause = f"There are {len(labels)} labels, and the model has {len(model.labels)} classes."
        raise RequestError(cause, "Give a name for each class, in the model's order.")
    return replace(model, labels=labels)


def _with_defaults(
    registry: Registry, task: Task, model: Model, request: Request, contract: Contract | None
) -> Request:
    """With the options that the contract and a source bundle bring."""
    if contract and contract.options_for:
        request = replace(request, given={**contract.options_for(model), **request.given})
    if model.bundle:
        adapter_of(task, model.bundle, Request())  # which refuses what the task cannot read
        kept = [stored_options(registry, info, request) for info in model.bundle.manifest.backends]
        request = replace(request, inherited={k: v for each in kept for k, v in each.items()})
    return request


def choose_backends(registry: Registry, names: Sequence[str]) -> list[Backend]:
    """The backends of these ``names``, or with none the default one of ``registry``."""
    backends = [registry.get(Backend, name) for name in dict.fromkeys(names)]
    return backends or [_default(registry, Backend, registry.all(Backend))]


def _with_precision(request: Request, model: Model, backends: Sequence[Backend]) -> Request:
    """The source's own precision is the default, or FP16 where a backend has no FP32."""
    if model.precision != "fp32":
        if request.given.get("precision", model.precision) != model.precision:
            raise RequestError(
                f"The source computes in {model.precision}, "
                f"and cannot be converted to {request.given['precision']}.",
                "Leave --precision out, or convert the FP32 model that this one was made from.",
            )
        return replace(request, inherited={**request.inherited, "precision": model.precision})
    earlier = model.bundle.manifest.precision if model.bundle else "fp32"
    if earlier != "fp32" and "precision" not in request.given:
        raise RequestError(
            f"The source bundle is {earlier}. A conversion starts again from its FP32 network, "
            "so the precision must be named.",
            f"Give --precision {earlier}, with typical inputs as before, or --precision fp32.",
        )
    for backend in backends:
        offered = backend.capabilities_for(request).precisions
        if "precision" not in request.given and "fp32" not in offered and "fp16" in offered:
            note(f"The {backend.name} backend has no fp32, so the precision is fp16.")
            return replace(request, inherited={**request.inherited, "precision": "fp16"})
    return request


def _shared_capabilities(
    backends: Sequence[Backend], request: Request, model: Model
) -> Capabilities:
    """What all of the backends can take, since they compile one graph."""
    asked = request.read(ConvertOptions)
    if asked.prepare_only and not any(backend.prepare for backend in backends):
        raise RequestError(
            f"{' and '.join(backend.name for backend in backends)} has nothing to prepare.",
            "Leave --prepare-only out, or name a backend that has a compiler.",
        )
    each = [_capabilities(backend, request, model) for backend in backends]
    if (
        len({(c.makes(asked.precision) and asked.precision != "fp32", c.tolerance) for c in each})
        > 1
    ):
        cause = "These backends cannot share a graph: one quantizes or rounds in its own way."
        raise RequestError(cause, "Make a bundle for each.")
    if asked.precision == "int8" and len({c.int8_per_channel for c in each}) > 1:
        raise RequestError(
            "These backends need different forms of INT8.", "Make a bundle for each."
        )
    listed = [c.int8_operators for c in each if c.int8_operators is not None]
    return Capabilities(
        precisions=frozenset.intersection(*(c.precisions for c in each)),
        dynamic_shapes=all(c.dynamic_shapes for c in each),
        max_opset=min((c.max_opset for c in each if c.max_opset), default=None),
        usual_opset=min((c.usual_opset for c in each if c.usual_opset), default=None),
        unsupported_operators=frozenset.union(*(c.unsupported_operators for c in each)),
        avoided_operators=frozenset.union(*(c.avoided_operators for c in each)),
        layers_in_loops=all(c.layers_in_loops for c in each),
        custom_domains=frozenset.intersection(*(c.custom_domains for c in each)),
        max_top_k=min((c.max_top_k for c in each if c.max_top_k), default=None),
        postprocessing=all(c.postprocessing for c in each),
        quantizes=all(c.makes(asked.precision) for c in each),
        own_precisions=frozenset.intersection(*(c.own_precisions for c in each)),
        tolerance=each[0].tolerance,
        rounding=max(c.rounding for c in each),
        symmetric_int8=any(c.symmetric_int8 for c in each),
        float_bias=any(c.float_bias for c in each),
        float_weights=any(c.float_weights for c in each),
        full_range_int8=all(c.full_range_int8 for c in each),
        int8_silu=any(c.int8_silu for c in each),
        int8_per_channel=any(c.int8_per_channel for c in each),
        defaults={name: value for c in each for name, value in c.defaults.items()},
        int8_operators=frozenset.intersection(*listed) if listed else None,
    )


def _capabilities(backend: Backend, request: Request, model: Model) -> Capabilities:
    """Of a backend that can do this conversion here."""
    asked = request.read(ConvertOptions)
    with stage("request", backend.name):
        if backend.framework not in (None, model.framework):
            cause = f"It starts from a {backend.framework} network, and this is {model.framework}."
            raise RequestError(cause, "Convert the checkpoint that this source was made from.")
        prepares = asked.prepare_only and backend.prepare
        if not (prepares or (availability := backend.availability(request)).can_compile):
            raise UnavailableError(availability.detail, availability.fix)
        found = backend.capabilities_for(request)
        if asked.precision not in found.precisions and model.precision == "fp32":
            raise RequestError(
                f"The {backend.name} backend does not offer {asked.precision}.",
                f"Use --precision with one of: {', '.join(sorted(found.precisions))}.",
            )
    return found


def _plan(
    task: Task, model: Model, request: Request, able: Capabilities, backends: Sequence[Backend]
) -> Plan:
    plan = task.plan(model, request, request.read(ConvertOptions).batch or model.batch, able)
    longest = {name: max(axis.traced, *axis.others, 1) for name, axis in plan.axes.items()}
    for spec in plan.inputs:
        shape = spec.shape_at(longest)
        size = math.prod(shape) * np.dtype(spec.dtype).itemsize
        limit_tensors(size, f"The input {spec.name} {list(shape)}")
    if backends and plan.axes and not able.dynamic_shapes:
        raise RequestError(
            f"The backend takes fixed shapes only, and these would vary: {', '.join(plan.axes)}.",
            "Give a fixed --size and --batch, and no option that makes another axis dynamic.",
        )
    for check_plan in filter(None, (backend.check_plan for backend in backends)):
        check_plan(plan, request)
    return plan


def _opset(asked: ConvertOptions, model: Model, able: Capabilities, reducer: Reducer | None) -> int:
    usual = min(able.usual_opset or _DEFAULT_OPSET, able.max_opset or _DEFAULT_OPSET)
    opset = asked.opset or model.opset or usual
    if reducer is None or opset >= reducer.min_opset:
        return opset
    cause = f"{reducer.name} needs opset {reducer.min_opset}."
    if asked.opset:
        raise RequestError(cause, f"Use --opset {reducer.min_opset} or higher.")
    note(f"{cause} It is used instead of opset {opset}.")
    return reducer.min_opset


def _choose_exporter(registry: Registry, model: Model, name: str | None) -> Exporter:
    fitting = [e for e in registry.all(Exporter) if e.framework == model.framework]
    exporter = registry.get(Exporter, name) if name else _default(registry, Exporter, fitting)
    if exporter.framework != model.framework:
        cause = f"The exporter {name} takes {exporter.framework} networks, not {model.framework}."
        raise RequestError(cause, "Leave --exporter out.")
    return exporter


def _choose_steps(registry: Registry, kind: type[Step], conversion: Conversion) -> list[Step]:
    names = [step.name for step in registry.all(kind) if step.applies(conversion)]
    return sorted((registry.get(kind, name) for name in names), key=lambda step: step.order)


def _default(
    registry: Registry, kind: type[Defaultable], records: Sequence[Defaultable]
) -> Defaultable:
    what = kind.__name__.lower()
    if not records:
        raise registry.lacks(f"{what} for this work")
    names = {record.name for record in records if record.default} or {r.name for r in records}
    if len(names) > 1:
        cause = f"There is no single default {what}."
        raise RequestError(cause, f"Give --{what} {' or '.join(sorted(names))}.")
    return registry.get(kind, names.pop())
