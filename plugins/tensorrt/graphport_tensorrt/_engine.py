"""Loading an engine, and running it: one context, one stream, and buffers for each tensor."""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np

from graphport.plugin import (
    Artifact,
    GraphportError,
    Request,
    RequestError,
    Tensors,
    UnavailableError,
)
from graphport_tensorrt._cuda import Buffer, Gpu
from graphport_tensorrt._library import Library, find_library
from graphport_tensorrt._options import MachineOptions, Shape, TrustOptions, explicit, shape_text
from graphport_tensorrt._target import Target

_REBUILD = "Build it for this machine: convert the bundle, or the source, with --backend tensorrt."
_built_here: set[bytes] = set()


def trust(engine: bytes) -> None:
    """Let this process load an engine that it has built: that holds no foreign code."""
    _built_here.add(sha256(engine).digest())


def load_engine(artifact: Artifact, request: Request, gpu: Gpu, path: Path) -> _EngineRunner:
    built = artifact.built
    maker = Target.parse(built["tensorrt"])
    try:
        library = find_library(request, maker.module)
    except UnavailableError:
        library = find_library(request)
    portable = bool(built.get("version_compatible"))
    _refuse_other_release(maker, library.target, portable)
    data = path.read_bytes()
    trusted = explicit(request).read(TrustOptions).trust_engine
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
    return _EngineRunner(library, gpu, runtime, engine, built.get("wide_outputs", {}))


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
    if built.get("plugins") and not explicit(request).read(MachineOptions).tensorrt_plugin:
        return UnavailableError(
            cause, f"It was built with {', '.join(built['plugins'])}: give --tensorrt-plugin FILE."
        )
    made = f"It was built with {Target.parse(built['tensorrt'])}"
    made += f" on {built['gpu']['name']}" if built.get("gpu") else ""
    fix = f"{made}, and this is {gpu.describe()['name']}. {_REBUILD}"
    if Target.parse(built["tensorrt"]).rtx:
        fix += "\nName this GPU with --target-gpu; or others, to build here and run there."
    return UnavailableError(cause, fix)


class _Binding:
    """An input or an output of the engine."""

    def __init__(self, library: Library, gpu: Gpu, engine: Any, name: str) -> None:
        trt = library.trt
        self.name = name
        self.is_input = engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT
        self.on_host = engine.get_tensor_location(name) == trt.TensorLocation.HOST
        self.dtype = np.dtype(trt.nptype(engine.get_tensor_dtype(name)))
        self.buffer = Buffer(gpu)
        #: Of the call in hand. None until the engine has told it, where it depends on the data.
        self.shape: Shape | None = None
        self.allocator: Any = None
        self.failure: BaseException | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape or ()) * int(self.dtype.itemsize)


def _allocator(trt: Any, binding: _Binding) -> Any:
    """Gives memory to an output once the engine knows its size. TensorRT swallows exceptions."""

    class Allocator(trt.IOutputAllocator):  # type: ignore[misc]
        def reallocate_output(self, name: str, memory: int, size: int, alignment: int) -> int:
            try:
                binding.buffer.reserve(size)
            except BaseException as error:
                binding.failure = error.with_traceback(None)
                return 0
            return binding.buffer.device

        def reallocate_output_async(
            self, name: str, memory: int, size: int, alignment: int, stream: int
        ) -> int:
            return self.reallocate_output(name, memory, size, alignment)

        def notify_shape(self, name: str, shape: Any) -> None:
            binding.shape = tuple(shape)

    return Allocator()


class _EngineRunner:
    """Runs an engine. ``wide_outputs`` has the types of outputs that TensorRT may narrow."""

    def __init__(
        self, library: Library, gpu: Gpu, runtime: Any, engine: Any, wide_outputs: Mapping[str, str]
    ) -> None:
        self._library, self._gpu, self._wide = library, gpu, wide_outputs
        self._lock = threading.Lock()
        # TensorRT's objects are freed when dropped, which must go from the last to the first.
        self._held = [runtime, engine]
        names = map(engine.get_tensor_name, range(engine.num_io_tensors))
        self._bindings = [_Binding(library, gpu, engine, name) for name in names]
        with ExitStack() as cleanup:
            for binding in self._bindings:
                cleanup.callback(binding.buffer.free)
            self._stream = gpu.call("cudaStreamCreate")
            cleanup.callback(gpu.call, "cudaStreamDestroy", self._stream)
            cleanup.callback(_drop, self._held)
            self._held.append(engine.create_execution_context())
            self._require(self._held[-1] is not None, "cannot start the engine")
            cleanup.callback(gpu.select)
            self._close = weakref.finalize(self, cleanup.pop_all().close)

    def run(self, feeds: Tensors) -> Tensors:
        with self._lock:
            if not self._close.alive:
                raise RequestError("This predictor has been closed.", "Load the bundle again.")
            self._gpu.select()
            self._library.forget_errors()
            try:
                self._enqueue(feeds)
            except BaseException:
                with suppress(GraphportError):  # no copy may outlive the call
                    self._gpu.call("cudaStreamSynchronize", self._stream)
                raise
            self._gpu.call("cudaStreamSynchronize", self._stream)
            return {
                binding.name: binding.buffer.view(binding.shape or (), binding.dtype).astype(
                    self._wide.get(binding.name, binding.dtype)
                )
                for binding in self._bindings
                if not binding.is_input
            }

    def close(self) -> None:
        with self._lock:
            self._close()

    @property
    def _context(self) -> Any:
        """Never put in a variable, where an error's traceback would keep its memory alive."""
        return self._held[-1]

    def _enqueue(self, feeds: Tensors) -> None:
        outputs = [binding for binding in self._bindings if not binding.is_input]
        for binding in self._bindings:
            if binding.is_input:
                self._feed(binding, feeds[binding.name])
        for binding in outputs:
            binding.shape, binding.failure = (
                tuple(self._context.get_tensor_shape(binding.name)),
                None,
            )
            if min(binding.shape, default=0) >= 0 and not binding.allocator:
                self._bind(binding)
                continue
            binding.shape = None
            if not binding.allocator:
                binding.allocator = _allocator(self._library.trt, binding)
                self._require(
                    self._context.set_output_allocator(binding.name, binding.allocator),
                    f"takes no allocator for {binding.name}",
                )
        started = self._context.execute_async_v3(int(self._stream))
        if started and any(binding.allocator for binding in outputs):
            self._gpu.call("cudaStreamSynchronize", self._stream)
        for binding in outputs:
            if binding.failure:
                raise binding.failure
        self._require(started, "cannot run the engine")
        for binding in outputs:
            self._require(binding.shape is not None, f"gave no shape for {binding.name}")
            binding.buffer.reserve(binding.size)  # it may not have asked for memory for nothing
            if not binding.on_host:
                binding.buffer.download(binding.size, self._stream)

    def _feed(self, binding: _Binding, array: Any) -> None:
        if array.shape != binding.shape:
            binding.shape = None
            if not self._context.set_input_shape(binding.name, array.shape):
                self._refuse(binding.name, array.shape)
            binding.shape = array.shape
        self._bind(binding)
        np.copyto(binding.buffer.view(array.shape, binding.dtype), array, casting="same_kind")
        binding.buffer.upload(binding.size, self._stream)

    def _refuse(self, name: str, shape: Shape) -> None:
        low, _, high = map(tuple, self._held[1].get_tensor_profile_shape(name, 0))
        if not all(a <= b <= c for a, b, c in zip(low, shape, high, strict=True)):
            raise UnavailableError(
                f"The engine takes {name} from {shape_text(low)} to {shape_text(high)}, "
                f"and not {shape_text(shape)}.",
                "Build it with a wider --profile.",
            )
        self._require(False, f"refuses {name} at {shape_text(shape)}")

    def _bind(self, binding: _Binding) -> None:
        binding.buffer.reserve(binding.size)
        address = binding.buffer.host if binding.on_host else binding.buffer.device
        self._require(
            self._context.set_tensor_address(binding.name, address), f"cannot bind {binding.name}"
        )

    def _require(self, done: object, problem: str) -> None:
        if not done:
            raise GraphportError(
                f"{self._library.target} {problem}. {self._library.first_error}",
                "--tensorrt-log info shows more of its log (in onnx2tensorrt, --log-level INFO).",
            )


def _drop(held: list[Any]) -> None:
    while held:
        held.pop()
