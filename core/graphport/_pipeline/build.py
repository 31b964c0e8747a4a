"""Compiling a finished graph for its backends, and verifying what they make of it."""

from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from graphport._api.backends import Artifact, Target
from graphport._api.stages import Build, ConversionJob, Graph, Verification
from graphport._bundle.evidence import Expectation
from graphport._bundle.manifest import (
    FORMAT_VERSION,
    METADATA_KEY,
    PLAIN_FORMAT,
    Interface,
    Tensors,
)
from graphport._options import Request, user_path
from graphport._pipeline.graph import check_size
from graphport._support.memory import release_memory
from graphport._support.messages import UnavailableError, stage
from graphport._support.weights import is_large, write_graph
from graphport._verify.checks import Subject, not_run, run_checks
from graphport._verify.scorecard import Scorecard
from graphport._version import __version__
from graphport.graphs import all_nodes, input_specs, output_specs


def compile_graph(job: ConversionJob, graph: Graph, calibration: Sequence[Tensors] = ()) -> Build:
    """Write ``graph`` into a new folder, and compile it for each backend of ``job``.

    ``calibration`` is for a compiler that quantizes.
    """
    conversion, model = graph.conversion, graph.conversion.model
    if large := is_large(graph.proto) or is_large(graph.network.proto):
        check_size(job, graph.proto)
    interface = Interface(
        format_version=FORMAT_VERSION if large else PLAIN_FORMAT,
        name=model.name,
        task=model.task,
        description=dict(conversion.plan.description),
        labels=model.labels,
        contract=job.contract.name if job.contract else None,
        inputs=input_specs(graph.proto),
        outputs=output_specs(graph.proto),
        axes=dict(graph.axes),
        batch=conversion.plan.batch,
        opset=conversion.opset,
        precision=job.options.precision if job.backends else model.precision,
    )
    path = _write_model(job, graph, interface)
    targets, not_run = [], {}
    for backend in job.backends:
        prepared = bool(backend.prepare) and job.options.prepare_only
        folder = path.parent if job.layout else path.parent / backend.name
        artifact = Artifact(path, folder, interface.precision, graph.axes, prepared_only=prepared)
        if backend.framework:  # a copy, since the source is yet to give the reference
            own = replace(model, network=deepcopy(model.network))
            artifact = replace(artifact, conversion=replace(conversion, model=own))
        target = Target(backend, conversion.request, replace(artifact, calibration=calibration))
        with stage("compile", backend.name, slow=bool(backend.compile) and not prepared):
            targets.append(target if prepared else target.compile())
            if reason := _why_not_run(target, graph):
                not_run[backend.name] = reason
    return Build(graph, interface, path, targets, not_run)


def verify(
    job: ConversionJob,
    build: Build,
    cases: Iterable[Expectation],
    comparator: Callable[[str], Any] | None = None,
) -> Verification:
    """Hold ``build`` to the source's ``cases``, on each backend that can run it here.

    Where none can, the fallback backend checks the graph. ``comparator`` is as in ``Subject``; the
    default allows only rounding errors.
    """
    comparator = comparator or partial(Scorecard, job.adapter)
    targets, reasons = build.runnable, build.not_run
    subject = Subject(build.interface, job.adapter, job.contract, build.model, targets, comparator)
    with stage("verify"):
        if not (wanted := job.options.verify) or job.conversion.model.reference is None:
            why = "there is nothing to compare with" if wanted else "--no-verify was given"
            reasons = {target.backend.name: why for target in build.targets}
            subject = replace(subject, targets=())
        elif not targets or all(each.backend.framework and not job.lossy for each in targets):
            subject = _on_fallback(job, build.graph, subject)  # no other run covers the ONNX file
        found = run_checks(subject, cases)
        checks = list(found.checks)
        for each in subject.targets:
            if each.backend.check_files:
                checks += each.backend.check_files(each.artifact, each.request)
    release_memory()
    return replace(found, checks=[*checks, *map(not_run, reasons, reasons.values())])


def _write_model(job: ConversionJob, graph: Graph, interface: Interface) -> Path:
    folder = next(path for n in count() if not (path := job.workspace / f"build{n}").exists())
    folder.mkdir()
    path = folder / (user_path(job.layout.model).resolve().name if job.layout else "model.onnx")
    path = path.with_suffix(".onnx") if job.layout and job.layout.compiled else path
    entries = {entry.key: entry.value for entry in graph.proto.metadata_props}
    entries[METADATA_KEY] = interface.model_dump_json()
    write_graph(
        graph.proto,
        path,
        producer_name="graphport",
        producer_version=__version__,
        metadata_props=[{"key": key, "value": value} for key, value in entries.items()],
    )
    return path


def _why_not_run(target: Target, graph: Graph) -> str | None:
    if target.artifact.prepared_only:
        return "prepared, and not compiled"
    known = target.backend.capabilities_for(target.request).custom_domains
    if foreign := graph.added_domains - known:
        operators = {node.op_type for node in all_nodes(graph.proto) if node.domain in foreign}
        names = ", ".join(sorted(operators))
        return f"{names} cannot be run here; the other checks are of the graph that feeds it"
    availability = target.backend.availability(target.request)
    return None if availability.can_run else availability.detail or "it cannot be run here"


def _on_fallback(job: ConversionJob, graph: Graph, subject: Subject) -> Subject:
    try:
        backend = job.registry.fallback_backend()
    except UnavailableError:
        if subject.targets:  # whose passing would hide that the ONNX file is unchecked
            raise
        return subject
    if portable := graph.portable:
        specs = {"inputs": input_specs(portable), "outputs": output_specs(portable)}
        interface = subject.interface.model_copy(update=specs)
        model = job.workspace / "portable.onnx"
        write_graph(portable, model)
        subject = replace(subject, interface=interface, contract=None, model=model)
    artifact = Artifact(subject.model, job.workspace, axes=graph.axes)
    return replace(subject, targets=[Target(backend, Request(), artifact), *subject.targets])
