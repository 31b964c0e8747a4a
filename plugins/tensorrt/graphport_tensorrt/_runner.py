"""Running an engine: one context, one stream, and a pair of buffers for each tensor."""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np

from graphport.plugin import GraphportError, RequestError, Tensors, UnavailableError
from graphport_tensorrt._cuda import Buffer, Gpu
from graphport_tensorrt._library import Library
from graphport_tensorrt._options import Shape, shape_text


class _Port:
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


def _allocator(trt: Any, port: _Port) -> Any:
    """Gives memory to an output once the engine knows its size. TensorRT swallows exceptions."""

    class Allocator(trt.IOutputAllocator):  # type: ignore[misc]
        def reallocate_output(self, name: str, memory: int, size: int, alignment: int) -> int:
            try:
                port.buffer.reserve(size)
            except BaseException as error:
                port.failure = error.with_traceback(None)
                return 0
            return port.buffer.device

        def reallocate_output_async(
            self, name: str, memory: int, size: int, alignment: int, stream: int
        ) -> int:
            return self.reallocate_output(name, memory, size, alignment)

        def notify_shape(self, name: str, shape: Any) -> None:
            port.shape = tuple(shape)

    return Allocator()


class EngineRunner:
    """``wide_outputs`` gives the graph's types of outputs that TensorRT may have narrowed."""

    def __init__(
        self, library: Library, gpu: Gpu, runtime: Any, engine: Any, wide_outputs: Mapping[str, str]
    ) -> None:
        self._library, self._gpu, self._wide = library, gpu, wide_outputs
        self._lock = threading.Lock()
        # TensorRT's objects are freed when dropped, which must go from the last to the first.
        self._held = [runtime, engine]
        names = map(engine.get_tensor_name, range(engine.num_io_tensors))
        self._ports = [_Port(library, gpu, engine, name) for name in names]
        with ExitStack() as cleanup:
            for port in self._ports:
                cleanup.callback(port.buffer.free)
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
                port.name: port.buffer.view(port.shape or (), port.dtype).astype(
                    self._wide.get(port.name, port.dtype)
                )
                for port in self._ports
                if not port.is_input
            }

    def close(self) -> None:
        with self._lock:
            self._close()

    @property
    def _context(self) -> Any:
        """Never put in a variable, where an error's traceback would keep its memory alive."""
        return self._held[-1]

    def _enqueue(self, feeds: Tensors) -> None:
        outputs = [port for port in self._ports if not port.is_input]
        for port in self._ports:
            if port.is_input:
                self._feed(port, feeds[port.name])
        for port in outputs:
            port.shape, port.failure = tuple(self._context.get_tensor_shape(port.name)), None
            if min(port.shape, default=0) >= 0 and not port.allocator:
                self._bind(port)
                continue
            port.shape = None
            if not port.allocator:
                port.allocator = _allocator(self._library.trt, port)
                self._require(
                    self._context.set_output_allocator(port.name, port.allocator),
                    f"takes no allocator for {port.name}",
                )
        started = self._context.execute_async_v3(int(self._stream))
        if started and any(port.allocator for port in outputs):
            self._gpu.call("cudaStreamSynchronize", self._stream)
        for port in outputs:
            if port.failure:
                raise port.failure
        self._require(started, "cannot run the engine")
        for port in outputs:
            self._require(port.shape is not None, f"gave no shape for {port.name}")
            port.buffer.reserve(port.size)  # it may not have asked for memory for nothing
            if not port.on_host:
                port.buffer.download(port.size, self._stream)

    def _feed(self, port: _Port, array: Any) -> None:
        if array.shape != port.shape:
            port.shape = None
            if not self._context.set_input_shape(port.name, array.shape):
                self._refuse(port.name, array.shape)
            port.shape = array.shape
        self._bind(port)
        np.copyto(port.buffer.view(array.shape, port.dtype), array, casting="same_kind")
        port.buffer.upload(port.size, self._stream)

    def _refuse(self, name: str, shape: Shape) -> None:
        low, _, high = map(tuple, self._held[1].get_tensor_profile_shape(name, 0))
        if not all(a <= b <= c for a, b, c in zip(low, shape, high, strict=True)):
            raise UnavailableError(
                f"The engine takes {name} from {shape_text(low)} to {shape_text(high)}, "
                f"and not {shape_text(shape)}.",
                "Build it with a wider --profile.",
            )
        self._require(False, f"refuses {name} at {shape_text(shape)}")

    def _bind(self, port: _Port) -> None:
        port.buffer.reserve(port.size)
        address = port.buffer.host if port.on_host else port.buffer.device
        self._require(
            self._context.set_tensor_address(port.name, address), f"cannot bind {port.name}"
        )

    def _require(self, done: object, problem: str) -> None:
        if not done:
            raise GraphportError(
                f"{self._library.target} {problem}. {self._library.first_error}",
                "--tensorrt-log info shows more of its log.",
            )


def _drop(held: list[Any]) -> None:
    while held:
        held.pop()
