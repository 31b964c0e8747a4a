"""Loading an engine, or saying why this machine cannot."""

from __future__ import annotations

from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path
from typing import Any

from graphport.plugin import Artifact, GraphportError, Request, RequestError, UnavailableError
from graphport_tensorrt._cuda import Gpu
from graphport_tensorrt._library import find_library
from graphport_tensorrt._options import MachineOptions, TrustOptions, typed
from graphport_tensorrt._runner import EngineRunner
from graphport_tensorrt._target import Target

_REBUILD = "Build it for this machine: convert the bundle, or the source, with --backend tensorrt."
_built_here: set[bytes] = set()


def trust(engine: bytes) -> None:
    """What this process has built holds no code but that of the TensorRT which it has loaded."""
    _built_here.add(sha256(engine).digest())


def load_engine(artifact: Artifact, request: Request, gpu: Gpu, path: Path) -> EngineRunner:
    built = artifact.built
    maker = Target.parse(built["tensorrt"])
    try:
        library = find_library(request, maker.module)
    except UnavailableError:
        library = find_library(request)
    portable = bool(built.get("version_compatible"))
    _refuse_other_release(maker, library.target, portable)
    data = path.read_bytes()
    trusted = typed(request).read(TrustOptions).trust_engine
    if portable and not (trusted or sha256(data).digest() in _built_here):
        raise RequestError(
            "A version-compatible engine holds a runtime of its own, which loading it would run.",
            "Give --trust-engine if you trust where it came from.",
        )

    gpu.select()
    library.start(request)
    runtime = library.trt.Runtime(library.logger)
    if portable:
        runtime.engine_host_code_allowed = True
    engine = runtime.deserialize_cuda_engine(data)
    if engine is None:
        raise _unloadable(
            f"{library.target} cannot load the engine. {library.first_error}", built, gpu, request
        )
    return EngineRunner(library, gpu, runtime, engine, built.get("wide_outputs", {}))


def _refuse_other_release(maker: Target, present: Target, portable: bool) -> None:
    # Within RTX, and towards later releases of a portable engine, the runtime itself decides.
    fits = maker.rtx == present.rtx and (
        maker.version[:3] == present.version[:3]
        or maker.rtx
        or (portable and present.version >= maker.version)
    )
    if not fits:
        raise UnavailableError(
            f"The engine was built with {maker}, and this machine has {present}.", _REBUILD
        )


def _unloadable(cause: str, built: Mapping[str, Any], gpu: Gpu, request: Request) -> GraphportError:
    if built.get("plugins") and not typed(request).read(MachineOptions).tensorrt_plugin:
        return UnavailableError(
            cause, f"It was built with {', '.join(built['plugins'])}: give --tensorrt-plugin FILE."
        )
    made = f"It was built with {Target.parse(built['tensorrt'])}"
    made += f" on {built['gpu']['name']}" if built.get("gpu") else ""
    fix = f"{made}, and this is {gpu.describe()['name']}. {_REBUILD}"
    if Target.parse(built["tensorrt"]).rtx:
        fix += "\nName this GPU with --target-gpu; or others, to build here and run there."
    return UnavailableError(cause, fix)
