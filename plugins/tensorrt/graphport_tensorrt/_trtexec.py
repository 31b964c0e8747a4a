"""``--prepare-only``: a script and sample inputs, for a target that has trtexec and no Python."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from graphport.plugin import Artifact, Request, RequestError, Tensors, note
from graphport_tensorrt._backend import engine_file, find_target
from graphport_tensorrt._graph import Graph
from graphport_tensorrt._options import (
    BuildOptions,
    EngineOptions,
    MachineOptions,
    explicit,
    shape_text,
)
from graphport_tensorrt._profiles import Profile, make_profile, profile_json
from graphport_tensorrt._replay import digest, results_name
from graphport_tensorrt._target import Target

_HEAD = """#!/bin/sh
# Builds the engine with {target}, and runs it on any sample inputs.
#
#   sh {script} [FOLDER]
#
# All goes into FOLDER (default: trtexec-out). If this is part of a bundle, take that back for:
#
#   graphport verify BUNDLE --trtexec-outputs FOLDER
#
# Set TRTEXEC if the program is not on the path. A Jetson has it in /usr/src/tensorrt/bin.
set -eu
trtexec=$(command -v "${{TRTEXEC:-{program}}}") || {{
    echo "There is no ${{TRTEXEC:-{program}}}. Set TRTEXEC to its path." >&2
    exit 3
}}
case $trtexec in /*) ;; *) trtexec=$PWD/$trtexec ;; esac
mkdir -p -- "${{1:-trtexec-out}}"
out=$(CDPATH='' cd -- "${{1:-trtexec-out}}" && pwd)
CDPATH='' cd -- "$(dirname -- "$0")"
rm -f -- "$out"/{engine} "$out"/{results}
"""
_ONE_RUN = ("--iterations=1", "--warmUp=0", "--duration=0")
_NARROWED = {"float64": "float32", "int64": "int32"}
_HARDWARE = {"ampere-plus": "ampere+", "same-compute-capability": "sameComputeCapability"}


def prepare(artifact: Artifact, request: Request) -> dict[str, Any]:
    target = find_target(request)
    graph = Graph(onnx.load(artifact.model, load_external_data=False))
    graph.check(target, target.lacks)
    if not explicit(request).read(MachineOptions).tensorrt_plugin:
        graph.check_plugins(target, lambda name: name.endswith("_TRT") and not target.rtx)
    for spec in graph.inputs:
        if re.search("[,']", spec.name):
            raise RequestError(
                f"trtexec cannot take an input named {spec.name!r}.",
                "Rename it, or build with graphport on the target.",
            )
    profile = make_profile(graph.inputs, artifact.axes, request.read(EngineOptions))
    beside = artifact.folder == artifact.model.parent  # it keeps no results to compare with
    examples = [feeds for feeds in artifact.examples if _fits(feeds, profile) and not beside]

    stem, engine = artifact.model.stem, shlex.quote(engine_file(artifact, request).name)
    script = artifact.folder / f"{stem}.trtexec.sh"
    model = f"{'./' if beside else '../'}{artifact.model.name}"
    shared = list(_machine_flags(request, target))
    build = [f"--onnx={model}", *_build_flags(graph, profile, request, target), *shared]
    commands = [_command(build, f'--saveEngine="$out"/{engine}')]
    for index, feeds in enumerate(examples):
        flags = [*_input_flags(artifact, index, feeds, profile, target), *shared, *_ONE_RUN]
        if not target.rtx and target.version >= (11,):  # or it copies neither inputs nor outputs
            flags += ["--includeDataTransfers", "--noCudaGraph"]
        files = f'--loadEngine="$out"/{engine} --exportOutput="$out"/{results_name(index)}'
        commands.append(_command(flags, files))
    head = _HEAD.format(
        target=target,
        script=" ".join(script.name.split()),
        program="tensorrt_rtx" if target.rtx else "trtexec",
        engine=engine,
        results=results_name("*"),
    )
    script.write_text("\n".join([head, *commands]), encoding="utf-8", newline="\n")
    script.chmod(0o755)
    note(f"On the target, run {script.name} to build the engine.")
    if plugins := [path.name for path in explicit(request).read(MachineOptions).tensorrt_plugin]:
        note(f"Put {', '.join(plugins)} beside that script, which names no folder of yours.")
    return {
        "tensorrt": target.text,
        "profile": profile_json(profile),
        "examples": [digest(feeds) for feeds in examples],
        "outputs": {spec.name: spec.dtype for spec in graph.outputs},
    }


def _command(flags: Sequence[str], files: str) -> str:
    return " \\\n    ".join([f'"$trtexec" {files}', *map(shlex.quote, flags)]) + "\n"


def _by_name(values: Mapping[str, str]) -> str:
    """trtexec takes a name with a colon in single quotes."""
    return ",".join(f"'{k}':{v}" if ":" in k else f"{k}:{v}" for k, v in values.items())


def _fits(feeds: Tensors, profile: Profile) -> bool:
    return all(
        np.less_equal(low, feeds[name].shape).all() and np.less_equal(feeds[name].shape, high).all()
        for name, (low, _, high) in profile.items()
    )


def _machine_flags(request: Request, target: Target) -> Iterator[str]:
    options = explicit(request).read(MachineOptions)
    if options.device_id:
        yield f"--device={options.device_id}"
    yield from (f"--staticPlugins=./{path.name}" for path in options.tensorrt_plugin)
    if options.tensorrt_log in ("info", "verbose"):
        yield "--verbose"
    if request.read(EngineOptions).version_compatible:
        yield "--versionCompatible"


def _build_flags(graph: Graph, profile: Profile, request: Request, target: Target) -> Iterator[str]:
    options = request.read(EngineOptions)
    yield "--skipInference"
    for index, flag in enumerate(("minShapes", "optShapes", "maxShapes") if profile else ()):
        yield f"--{flag}={_by_name({k: shape_text(v[index]) for k, v in profile.items()})}"
    if not options.tf32:
        yield "--noTF32"
    if graph.reduced and not target.rtx and target.version < (11,):
        yield from ["--stronglyTyped"] if target.version >= (9,) else _precision_flags(graph)
    if options.workspace:
        yield f"--memPoolSize=workspace:{max(1, options.workspace >> 20)}"
    if options.optimization_level is not None:
        yield f"--builderOptimizationLevel={options.optimization_level}"
    if level := _HARDWARE.get(options.hardware_compatibility):
        yield f"--hardwareCompatibilityLevel={level}"
    if names := [name.lower() for name in options.target_gpu]:
        numbers = [name[2:] for name in names if re.fullmatch("sm[0-9]+", name)]
        if names != ["current"] and len(numbers) < len(names):
            raise RequestError(
                f"--target-gpu cannot be {', '.join(names)}.",
                "Name current alone, or GPUs such as sm89.",
            )
        yield f"--computeCapabilities={','.join(numbers)}" if numbers else "--useGpu"
    if cache := explicit(request).read(BuildOptions).timing_cache:
        yield f"--timingCacheFile=./{cache.name}"


def _precision_flags(graph: Graph) -> Iterator[str]:
    """As ``Library.allow_precisions`` sets them."""
    yield from (f"--{name}" for name in graph.reduced)
    held = [name for name in graph.float_nodes() if not re.search("[,:']", name)]
    if "fp16" in graph.reduced and held:
        yield "--precisionConstraints=prefer"
        for flag in ("layerPrecisions", "layerOutputTypes"):
            yield f"--{flag}={_by_name(dict.fromkeys(held, 'fp32'))}"


def _input_flags(
    artifact: Artifact, index: int, feeds: Tensors, profile: Profile, target: Target
) -> Iterator[str]:
    """Writes one case's inputs, as the engine will take them."""
    folder = artifact.folder / "trtexec-inputs"
    folder.mkdir(exist_ok=True)
    files = {}
    for place, (name, array) in enumerate(feeds.items()):
        keeps = array.dtype == np.int64 and (target.rtx or target.version >= (9,))
        dtype = array.dtype.name if keeps else _NARROWED.get(array.dtype.name, array.dtype.name)
        files[name] = f"{folder.name}/{index}-{place}.bin"
        array.astype(dtype).tofile(artifact.folder / files[name])
    yield f"--loadInputs={_by_name(files)}"
    if profile:
        yield f"--shapes={_by_name({name: shape_text(feeds[name].shape) for name in profile})}"
