"""The last stage: the bundle's other files, its manifest, and the move into place."""

from __future__ import annotations

import json
import platform
import shutil
import sys
from collections.abc import Collection, Sequence
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

from graphport._api.adapter import Adapter
from graphport._api.backends import Backend, Target
from graphport._api.records import Library
from graphport._api.registry import Registry
from graphport._api.stages import ConversionJob, Reporter, Verification, Work
from graphport._bundle.bundle import MANIFEST, Bundle
from graphport._bundle.destination import Destination, publish_private
from graphport._bundle.evidence import write_evidence
from graphport._bundle.manifest import (
    HIDDEN,
    BackendInfo,
    Interface,
    Manifest,
    Setting,
    SourceInfo,
    write_manifest,
)
from graphport._pipeline.graph import graph_check
from graphport._pipeline.privacy import PrivatePaths, without_paths
from graphport._pipeline.resolve import asset_file
from graphport._predictor import stacked, under_file_names
from graphport._support.files import DATA_SUFFIX, sha256
from graphport._support.messages import stage
from graphport._support.weights import write_graph

_NETWORK, _EVIDENCE, _PRIVATE = "source/network.onnx", "source/results.npz", "private"


def publish(work: Work, destination: Destination) -> Bundle:
    job, folder = work.job, work.build.model.parent
    build = replace(work.build, targets=[_prepared(work, each) for each in work.build.targets])
    for reporter in () if job.layout else job.registry.all(Reporter):
        if reporter.add_files:
            reporter.add_files(job, build, work.verification)
    if job.layout and job.layout.compiled:
        build.model.unlink()
        build.model.with_name(build.model.name + DATA_SUFFIX).unlink(missing_ok=True)
    manifest = write_bundle(replace(work, build=build), destination)
    if job.layout and job.layout.add_files:
        job.layout.add_files(Bundle(folder / destination.model_name), build.graph.conversion)
        further = _hashes(folder, besides={*manifest.files, destination.manifest_name})
        manifest = manifest.model_copy(update={"further_files": further})
        write_manifest(folder / destination.manifest_name, manifest)
    if job.cache and not (job.contract or job.layout):  # those are code, which no key shows
        job.cache.keep_bundle(job, folder)
    bundle = destination.publish(folder)
    if (job.workspace / _PRIVATE).exists():
        publish_private(job.workspace / _PRIVATE, destination.resolved)
    return bundle


def describe_bundle(
    registry: Registry, folder: Path, manifest: Manifest, adapter: Adapter, found: Verification
) -> None:
    """Write ``manifest`` into the bundle's ``folder``, and the reporters' files about it."""
    for reporter in registry.all(Reporter):
        if reporter.describe:
            with stage("report", reporter.name):
                names = reporter.describe(registry, folder, manifest, adapter, found)
            files = manifest.files | {name: sha256(folder / name) for name in names}
            manifest = manifest.model_copy(update={"files": dict(sorted(files.items()))})
    write_manifest(folder / MANIFEST, manifest)


def _prepared(work: Work, target: Target) -> Target:
    backend, interface = target.backend, work.build.interface
    if not (backend.prepare and target.artifact.prepared_only):
        return target
    with stage("prepare", backend.name):
        feeds = (work.job.adapter.feed(case.sample) for case in work.verification.stored_cases)
        examples = [under_file_names(stacked([feed], interface), interface) for feed in feeds]
        private = work.job.workspace / _PRIVATE
        artifact = replace(target.artifact, examples=examples, private=private)
        artifact.folder.mkdir(exist_ok=True)
        built = backend.prepare(artifact, target.request) or {}
    return replace(target, artifact=replace(artifact, built=built))


def write_bundle(work: Work, destination: Destination) -> Manifest:
    """Complete the folder of the build in ``work`` as a bundle for ``destination``."""
    job, folder, model = work.job, work.build.model.parent, work.job.conversion.model
    for empty in [path for path in folder.iterdir() if path.is_dir() and not any(path.iterdir())]:
        empty.rmdir()
    for name in model.assets:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(asset_file(job.conversion, job.workspace, name), folder / name)
    if job.layout:
        manifest = _manifest(work, destination.model_name)
        write_manifest(folder / destination.manifest_name, manifest)
        return manifest
    (folder / _NETWORK).parent.mkdir(exist_ok=True)
    write_graph(work.build.graph.network.proto, folder / _NETWORK)
    lines = "".join(" ".join(label.splitlines()) + "\n" for label in model.labels)
    (folder / "labels.txt").write_text(lines, encoding="utf-8", newline="\n")
    if cases := work.verification.stored_cases:
        write_evidence(folder / _EVIDENCE, cases)
    manifest = _manifest(work, destination.model_name)
    describe_bundle(job.registry, folder, manifest, job.adapter, work.verification)
    return manifest


def _manifest(work: Work, model_name: str) -> Manifest:
    job, build, model = work.job, work.build, work.job.conversion.model
    files, private = _hashes(build.model.parent), PrivatePaths.of(job)
    earlier = model.bundle and model.bundle.manifest
    hashes = {path.name: sha256(path) for path in model.files}
    name = Path(job.source.text).absolute().name if job.source.path else job.source.text
    weights = next(iter(hashes.values()), None)
    checks = [*model.checks, *work.source_checks, graph_check(build.graph)]
    checks += work.verification.checks
    return Manifest(
        **dict(build.interface),
        source=SourceInfo(name=name, loader=job.loader.name, sha256=weights, files=hashes),
        original_source=(earlier.original_source or earlier.source) if earlier else None,
        backends=tuple(_backend_info(job, backend, build.targets) for backend in job.backends),
        options=_settings(job, build.interface, private),
        steps=build.graph.steps,
        tools=_tool_versions(job),
        model=model_name,
        network=_NETWORK if _NETWORK in files else None,
        evidence=_EVIDENCE if _EVIDENCE in files else None,
        assets=tuple(model.assets),
        files=files,
        budget=work.verification.budget,
        source_precision=model.precision,
        checks=tuple(c.model_copy(update={"detail": private.hide(c.detail)}) for c in checks),
        assumptions=(*(earlier.assumptions if earlier else ()), *model.assumptions),
        notes=private.tell(work.notes),
    )


def _hashes(folder: Path, besides: Collection[str] = ()) -> dict[str, str]:
    found = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*"))}
    return {name: sha256(p) for name, p in found.items() if p.is_file() and name not in besides}


def _backend_info(job: ConversionJob, backend: Backend, targets: Sequence[Target]) -> BackendInfo:
    own = (job.conversion.request.read(o) for o in backend.options if "convert" in o.commands)
    values = {name: value for each in own for name, value in without_paths(each).items()}
    info = BackendInfo(name=backend.name, options=PrivatePaths(()).hide(values))
    for target in (each for each in targets if each.backend is backend):
        place = json.dumps(str(job.workspace))[1:-1]  # a compiler's record may name its files
        built = json.loads(json.dumps(dict(target.artifact.built)).replace(place, HIDDEN))
        made = {"built": built, "tensors": tuple(target.tensors)}
        return info.model_copy(update={**made, "prepared_only": target.artifact.prepared_only})
    return info


def _settings(
    job: ConversionJob, interface: Interface, private: PrivatePaths
) -> dict[str, Setting]:
    """Each option that was read, with its value and where that came from."""
    model, plan, request = job.conversion.model, job.conversion.plan, job.conversion.request
    from_model: dict[str, Any] = {"loader": job.loader.name, **plan.settings}
    defaults = {
        "backend": [backend.name for backend in job.backends],
        "exporter": job.exporter.name,
        "batch": plan.batch and str(plan.batch),
        "opset": interface.opset,
    }
    if model.batch:
        from_model["batch"] = defaults["batch"]
    if model.opset or interface.opset != job.conversion.opset:
        from_model["opset"] = interface.opset
    settings = {}
    for options in job.registry.options("convert", job.records):
        for name, value in private.hide(without_paths(request.read(options))).items():
            if name in request.given:
                settings[name] = Setting(value=value, origin="user")
            elif request.inherited.get(name):
                settings[name] = Setting(value=value, origin="model")
            elif name in from_model:
                settings[name] = Setting(value=from_model[name], origin="model")
            else:
                settings[name] = Setting(value=defaults.get(name, value), origin="default")
    return settings


def _tool_versions(job: ConversionJob) -> dict[str, str]:
    registry = job.registry
    installed = [registry.get(type(record), record.name) for record in job.records]  # not a copy
    plugins = sorted({registry.owner(record).distribution for record in installed})
    imported = [library for library in registry.all(Library) if library.name in sys.modules]
    libraries = [name for library in imported for name in library.distributions]
    names = ["graphport", *plugins, "numpy", "onnx", *libraries]
    present = (name for name in names if any(metadata.distributions(name=name)))
    return {"python": platform.python_version()} | {n: metadata.version(n) for n in present}
