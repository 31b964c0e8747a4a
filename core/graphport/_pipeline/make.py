"""The pipeline: load, export, postprocess, compile, verify, and only then publish."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import onnx

from graphport import __version__
from graphport._bundle.bundle import Bundle
from graphport._bundle.destination import Destination
from graphport._bundle.manifest import (
    FORMAT_VERSION,
    METADATA_KEY,
    BackendInfo,
    Manifest,
    write_manifest,
)
from graphport._bundle.workspace import workspace
from graphport._cache.cache import Cache
from graphport._cache.network import network_of
from graphport._inputs import depends_on, recording, sha256
from graphport._pipeline import provenance
from graphport._pipeline.backends import Delivery
from graphport._pipeline.graph import GraphBuild
from graphport._pipeline.job import Job, settle
from graphport._pipeline.reduce import Reducing
from graphport._progress import observer, stage
from graphport._registry import Registry
from graphport._samples import gather
from graphport._verify.evidence import write_evidence
from graphport._verify.reference import Reference
from graphport.graphs import input_specs, output_specs
from graphport.plugin._data import Check, Interface, Source, Tensors
from graphport.plugin._options import ConvertOptions, Request
from graphport.plugin._records import Contract

_NETWORK = "source/network.onnx"
_EVIDENCE = "source/results.npz"


def make(
    registry: Registry,
    source: Source,
    request: Request,
    contract: Contract | None,
    destination: Destination,
    cache: Cache,
    notes: Sequence[str],
    keep: Callable[[Bundle, Sequence[Path]], None],
) -> Bundle:
    """``keep`` is shown the finished bundle, and the source's files, before it is published."""
    layout = destination.layout
    job = settle(registry, source, request, contract)
    with stage("request"):
        destination.refuse_overwriting(job.conversion.model.files)
        for path in job.conversion.model.files or [None]:
            depends_on(path)
        reference = Reference(job.conversion, job.task, job.adapter)
        reducing = Reducing(job, job.reducer, cache) if job.reducer else None
        calibration = _for_the_compiler(job)
    build = GraphBuild(job.recipe, job.conversion, network_of(job, cache))
    interface = _interface(job, build)

    with stage("write"), workspace(destination.resolved) as scratch:
        observer.get().made_scratch(str(scratch))
        folder = scratch / "finished"
        folder.mkdir()
        delivered = folder / destination.model_name
        compiled_only = layout and layout.compiled
        model = delivered.with_suffix(".onnx") if compiled_only else delivered
        if not destination.loose:
            _write_extras(folder, interface, build.network)
        _write_assets(job, build, folder)
        checks = [*job.conversion.model.checks, *reference.checks, build.check]
        common = set(folder.iterdir())

        def deliver(build: GraphBuild) -> tuple[GraphBuild, Delivery, list[Check]]:
            _remove(set(folder.iterdir()) - common)  # those of a build that missed the budget
            _write_model(model, interface, build.graph)
            delivery = Delivery(job, build, interface, model, destination.loose, calibration)
            delivery.compile()
            if reducing:
                return build, delivery, delivery.verify_reduced(reducing, reference.kept, scratch)
            return build, delivery, delivery.verify(reference, scratch)

        if reducing:
            draft = scratch / "fp32.onnx"
            _write_model(draft, interface, build.graph)
            checks += Delivery(job, build, interface, draft, True).verify_draft(reference, scratch)
            outcome = reducing.reduce(build, interface, reference.kept, scratch, deliver)
        else:
            outcome = deliver(build)
        build, delivery, delivery_checks = outcome
        checks += delivery_checks
        delivery.prepare(reference.kept)
        if compiled_only:
            model.unlink()
        if reference.kept and not destination.loose:
            write_evidence(folder / _EVIDENCE, reference.kept)
        manifest = _manifest(job, build, interface, delivered, delivery.infos, checks, notes)
        if reducing:
            manifest = manifest.model_copy(update={"budget": reducing.budget()})
        write_manifest(folder / destination.manifest_name, manifest)
        if layout and layout.add_files:
            layout.add_files(Bundle(delivered), build.conversion)
        if not layout:
            with recording(None):  # its manifest is no input
                keep(Bundle(folder), job.conversion.model.files)
        return destination.publish(folder)


def _remove(paths: Iterable[Path]) -> None:
    for path in paths:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def _for_the_compiler(job: Job) -> Sequence[Tensors]:
    conversion = job.conversion
    if job.reducer or conversion.request.read(ConvertOptions).precision != "int8":
        return ()
    return gather(job.registry, conversion, job.adapter, hold_out=False).calibration


def _interface(job: Job, build: GraphBuild) -> Interface:
    model, plan = job.conversion.model, job.conversion.plan
    return Interface(
        format_version=FORMAT_VERSION,
        name=model.name,
        task=model.task,
        description=dict(plan.description),
        labels=model.labels,
        contract=job.recipe.contract.name if job.recipe.contract else None,
        inputs=input_specs(build.graph),
        outputs=output_specs(build.graph),
        axes=build.axes,
        batch=plan.batch,
        opset=build.conversion.opset,
        precision=job.conversion.request.read(ConvertOptions).precision,
    )


def _write_extras(folder: Path, interface: Interface, network: onnx.ModelProto) -> None:
    (folder / _NETWORK).parent.mkdir()
    (folder / _NETWORK).write_bytes(network.SerializeToString())
    lines = "".join(" ".join(label.splitlines()) + "\n" for label in interface.labels)
    (folder / "labels.txt").write_text(lines, encoding="utf-8", newline="\n")


def _write_model(path: Path, interface: Interface, graph: onnx.ModelProto) -> None:
    entries = {entry.key: entry.value for entry in graph.metadata_props}
    onnx.helper.set_model_props(graph, entries | {METADATA_KEY: interface.model_dump_json()})
    graph.producer_name, graph.producer_version = "graphport", __version__
    path.write_bytes(graph.SerializeToString())


def _write_assets(job: Job, build: GraphBuild, folder: Path) -> None:
    for name, write in job.conversion.model.assets.items():
        with stage("write", name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            write(folder / name, build.conversion)
    job.adapter.use_assets(folder.joinpath)


def _manifest(
    job: Job,
    build: GraphBuild,
    interface: Interface,
    model_file: Path,
    backends: Sequence[BackendInfo],
    checks: Sequence[Check],
    notes: Sequence[str],
) -> Manifest:
    model, plan, request = job.conversion.model, job.conversion.plan, job.conversion.request
    folder = model_file.parent
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    files = {path.relative_to(folder).as_posix(): sha256(path) for path in paths}
    # The values of the options that were left open, by where they came from.
    from_model: dict[str, Any] = {"loader": job.loader.name, **plan.settings}
    defaults = {
        "backend": [backend.name for backend in job.backends],
        "exporter": job.recipe.exporter.name,
        "batch": plan.batch and str(plan.batch),
        "opset": interface.opset,
    }
    if model.batch:
        from_model["batch"] = defaults["batch"]
    if model.opset or interface.opset != job.conversion.opset:
        from_model["opset"] = interface.opset
    earlier = model.bundle and model.bundle.manifest
    return Manifest(
        **dict(interface),
        source=provenance.source_info(job.source, job.loader, model),
        original_source=(earlier.original_source or earlier.source) if earlier else None,
        backends=tuple(backends),
        options=provenance.effective_options(request, job.records, from_model, defaults),
        steps=tuple(build.steps),
        tools=provenance.tool_versions(job.registry, job.records),
        model=model_file.name,
        network=_NETWORK if _NETWORK in files else None,
        evidence=_EVIDENCE if _EVIDENCE in files else None,
        assets=tuple(model.assets),
        files=files,
        checks=tuple(checks),
        notes=tuple(notes),
    )
