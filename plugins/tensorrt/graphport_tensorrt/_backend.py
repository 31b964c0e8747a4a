"""What the backend can take and do here, and which runner serves a bundle."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from graphport.plugin import (
    Artifact,
    Availability,
    Capabilities,
    Request,
    RequestError,
    Runner,
    UnavailableError,
)
from graphport_tensorrt._cuda import Gpu
from graphport_tensorrt._library import find_library
from graphport_tensorrt._options import (
    BuildOptions,
    EngineOptions,
    MachineOptions,
    NameOptions,
    ReplayOptions,
    explicit,
)
from graphport_tensorrt._target import Target

_DEFAULT_TARGET = Target(rtx=False, version=(11,))


def engine_file(artifact: Artifact, request: Request) -> Path:
    # Read as an option, so that a manifest can give nothing but a plain name.
    named = Request(request.given, {"engine_name": artifact.built.get("engine")})
    return artifact.folder / (
        named.read(NameOptions).engine_name or f"{artifact.model.stem}.engine"
    )


def find_target(request: Request) -> Target:
    version = explicit(request).read(BuildOptions).tensorrt_version
    if version and request.given.get("prepare_only"):
        return Target.parse(version)
    return find_library(request).target


def find_gpu(request: Request) -> Gpu:
    gpu = Gpu(explicit(request).read(MachineOptions).device_id)
    if gpu.index >= gpu.count:
        raise RequestError(
            f"There is no GPU {gpu.index}: this machine has {gpu.count}, counted from 0.",
            "Give another --device-id.",
        )
    return gpu


def capabilities(request: Request) -> Capabilities:
    options = request.read(EngineOptions)
    for name, example in (("size", "320..1280"), ("batch", "1..8")):
        if str(request.given.get(name)).lower() == "dynamic" and not options.profile:
            raise RequestError(
                f"An engine needs bounds, and the {name} has none.",
                f"Give a range, such as --{name} {example}.",
            )
    try:
        target = find_target(request)
    except UnavailableError as error:
        if request.given.get("prepare_only"):
            raise RequestError(
                "--prepare-only needs to know the target's TensorRT.",
                "Give --tensorrt-version 8.6, 10.3, 11 or rtx, for example.",
            ) from error
        return _DEFAULT_TARGET.capabilities  # what is missing is for `availability` to say
    if options.target_gpu and not target.rtx:
        raise RequestError(
            f"--target-gpu is for TensorRT-RTX. {target} builds for the GPU that it runs on.",
            "Use --hardware-compatibility. --target-gpu none clears a source bundle's targets.",
        )
    if options.version_compatible and target.rtx:
        raise RequestError(
            f"{target} has no lean runtime, which --version-compatible puts into the engine.",
            "Leave the flag out, or build with TensorRT itself.",
        )
    if options.efficient_nms:  # it takes the place of the standard form
        return replace(target.capabilities, avoided_operators=frozenset({"Loop"}))
    return target.capabilities


def availability(request: Request) -> Availability:
    if folder := explicit(request).read(ReplayOptions).trtexec_outputs:
        return Availability(can_compile=False, detail=f"It replays the outputs in {folder}.")
    try:
        library = find_library(request)
    except UnavailableError as error:
        return Availability(can_compile=False, can_run=False, detail=error.cause, fix=error.fix)
    try:
        gpu = find_gpu(request).describe()
    except UnavailableError as error:
        if library.needs_gpu_to_build:
            return Availability(
                can_compile=False,
                can_run=False,
                detail=f"{library.target} needs a GPU to build and to run, and {error.cause}.",
                fix=f"{error.fix} To build on another machine, use --prepare-only.",
            )
        return _built_only(error.cause, error.fix)
    present = f"sm{gpu['compute_capability'].replace('.', '')}"
    targets = [name.lower() for name in request.read(EngineOptions).target_gpu]
    if targets and not {present, "current"} & set(targets):
        return _built_only(
            f"the {gpu['name']} ({present}) is not among the targets ({', '.join(targets)})",
            f"Convert with --target-gpu {present} as well.",
        )
    return Availability(detail=f"{library.target} on {gpu['name']} ({present}).")


def _built_only(cause: str, fix: str) -> Availability:
    return Availability(
        can_run=False,
        detail=f"Engines are built, not run, here: {cause}. "
        "On the target, `graphport verify BUNDLE` checks one.",
        fix=fix,
    )


def open_runner(artifact: Artifact, request: Request) -> Runner:
    if folder := explicit(request).read(ReplayOptions).trtexec_outputs:
        from graphport_tensorrt._replay import Replay

        return Replay(artifact, folder)
    if artifact.prepared_only:
        raise UnavailableError(
            "This bundle was prepared for TensorRT, and holds no engine.",
            "Convert the bundle itself with --backend tensorrt. Or run its trtexec script, and "
            "give the results to `verify --trtexec-outputs`.",
        )
    from graphport_tensorrt._engine import load_engine

    return load_engine(artifact, request, find_gpu(request), engine_file(artifact, request))
