"""The CUDA runtime through cuda-python, with every status checked."""

from __future__ import annotations

import ctypes
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from graphport.plugin import GraphportError, UnavailableError, brief

_NO_DRIVER = "Install NVIDIA's driver, or check that `nvidia-smi` lists the GPU."


def _runtime() -> Any:
    try:
        return import_module("cuda.bindings.runtime")
    except ImportError:
        try:
            return import_module("cuda.cudart")  # before 12.6.2, as on many a Jetson
        except ImportError as error:
            raise UnavailableError(
                "cuda-python is not installed",
                "Install the cuda-python of this machine's CUDA, such as 'cuda-python<13' for 12.",
            ) from error


class Gpu:
    """One GPU. Raises ``UnavailableError`` with the cause if there is no such thing."""

    def __init__(self, index: int) -> None:
        self.runtime = _runtime()
        self.index = index
        try:
            status, count = self.runtime.cudaGetDeviceCount()
        except RuntimeError as error:  # some releases raise where the driver is missing
            raise UnavailableError(
                f"there is no NVIDIA driver ({brief(error)})", _NO_DRIVER
            ) from error
        if status or not count:
            reason = f" ({status.name})" if status else ""
            raise UnavailableError(f"there is no usable NVIDIA GPU or driver{reason}", _NO_DRIVER)
        self.count: int = count

    def call(self, function: str, *arguments: Any) -> Any:
        """The function's value, if it has one."""
        status, *values = getattr(self.runtime, function)(*arguments)
        if status:
            short = status.name == "cudaErrorMemoryAllocation"
            raise GraphportError(
                f"{function} failed on GPU {self.index}: {status.name}.",
                "Free some of its memory, or use a smaller size or batch."
                if short
                else "Check the GPU and its driver with `nvidia-smi`.",
            )
        return values[0] if values else None

    def select(self) -> None:
        """Each thread has a current device of its own."""
        self.call("cudaSetDevice", self.index)

    def describe(self) -> dict[str, str]:
        properties = self.call("cudaGetDeviceProperties", self.index)
        return {
            "name": bytes(properties.name).partition(b"\0")[0].decode(errors="replace"),
            "compute_capability": f"{properties.major}.{properties.minor}",
        }


class Buffer:
    """Device memory and its pinned twin on the host. They grow, and are otherwise reused."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._size = 0
        self.device = 0
        self.host = 0

    def reserve(self, size: int) -> None:
        size = max(size, 1)  # an empty tensor needs an address too
        if size > self._size:
            self.free()
            self.device = int(self._gpu.call("cudaMalloc", size))
            self.host = int(self._gpu.call("cudaMallocHost", size))
            self._size = size

    def view(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """The host's side, valid until the buffer grows or is freed."""
        memory = (ctypes.c_byte * self._size).from_address(self.host)
        return np.ndarray(shape, dtype, memoryview(memory))

    def upload(self, size: int, stream: Any) -> None:
        self._copy(self.device, self.host, size, "cudaMemcpyHostToDevice", stream)

    def download(self, size: int, stream: Any) -> None:
        self._copy(self.host, self.device, size, "cudaMemcpyDeviceToHost", stream)

    def free(self) -> None:
        device, host = self.device, self.host
        self.device = self.host = self._size = 0
        try:
            if device:
                self._gpu.call("cudaFree", device)
        finally:
            if host:
                self._gpu.call("cudaFreeHost", host)

    def _copy(self, target: int, source: int, size: int, direction: str, stream: Any) -> None:
        if size:
            kind = getattr(self._gpu.runtime.cudaMemcpyKind, direction)
            self._gpu.call("cudaMemcpyAsync", target, source, size, kind, stream)
