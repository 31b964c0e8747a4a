"""A strict stand-in for cuda.bindings.runtime.

Work on a stream happens only when it is waited for, and memory is checked at that time, so a
missing wait, a stale address and an overrun all show.
"""

import ctypes
import enum
import itertools
import threading
from types import SimpleNamespace


class Status(enum.IntEnum):
    cudaSuccess = 0  # noqa: N815
    cudaErrorMemoryAllocation = 2  # noqa: N815
    cudaErrorInsufficientDriver = 35  # noqa: N815


class Faults:
    """Counts the calls that can fail, of CUDA and of TensorRT, and fails the chosen one."""

    def __init__(self):
        self.calls = []
        self.failing = None

    def __call__(self, name):
        self.calls.append(name)
        return self.failing in (name, len(self.calls) - 1)


class FakeCuda:
    def __init__(self, faults, gpus=2):
        self.faults, self.gpus = faults, gpus
        self.device, self.pinned, self.streams = {}, {}, {}
        self.current = threading.local()
        self._handles = itertools.count(1 << 40, 1 << 32)
        functions = {
            "cudaGetDeviceCount": lambda: [self.gpus],
            "cudaSetDevice": lambda index: setattr(self.current, "index", index),
            "cudaGetDeviceProperties": self._properties,
            "cudaMalloc": lambda size: self._add(self.device, bytearray(b"\xff" * size)),
            "cudaFree": lambda address: self._remove(self.device, address),
            "cudaMallocHost": self._pin,
            "cudaFreeHost": lambda address: self._remove(self.pinned, address),
            "cudaStreamCreate": lambda: self._add(self.streams, []),
            "cudaStreamDestroy": lambda stream: self._remove(self.streams, stream),
            "cudaStreamSynchronize": self.wait,
            "cudaMemcpyAsync": self._copy,
        }
        self.module = SimpleNamespace(
            cudaMemcpyKind=SimpleNamespace(cudaMemcpyHostToDevice=1, cudaMemcpyDeviceToHost=2),
            **{name: self._checked(name, function) for name, function in functions.items()},
        )

    @property
    def held(self):
        return len(self.device) + len(self.pinned) + len(self.streams)

    def enqueue(self, stream, work):
        self.streams[stream].append(work)

    def wait(self, stream):
        while self.streams[stream]:
            self.streams[stream].pop(0)()

    def read(self, address, size):
        assert size <= len(self.device[address])
        return bytes(self.device[address][:size])

    def write(self, address, data):
        assert len(data) <= len(self.device[address])
        self.device[address][: len(data)] = data

    def _checked(self, name, function):
        def call(*arguments):
            if not self.gpus:
                return Status.cudaErrorInsufficientDriver, None
            if self.faults(name):
                if name in ("cudaFree", "cudaFreeHost", "cudaStreamDestroy"):
                    function(*arguments)  # these report earlier errors, and still do their job
                if name == "cudaStreamSynchronize":
                    self.streams[arguments[0]].clear()
                return Status.cudaErrorMemoryAllocation, None
            return Status.cudaSuccess, *(function(*arguments) or ())

        return call

    def _properties(self, index):
        return [SimpleNamespace(name=b"Fake GPU %d\0\0" % index, major=8, minor=6)]

    def _add(self, table, value):
        assert hasattr(self.current, "index"), "no device was set in this thread"
        handle = next(self._handles)
        table[handle] = value
        return [handle]

    def _remove(self, table, handle):
        assert table is not self.streams or not table[handle], "work is pending"
        del table[handle]

    def _pin(self, size):
        memory = ctypes.create_string_buffer(size)
        self.pinned[ctypes.addressof(memory)] = memory
        return [ctypes.addressof(memory)]

    def _copy(self, target, source, size, kind, stream):
        def work():
            assert size <= len(self.pinned[source if kind == 1 else target])
            if kind == 1:
                self.write(target, ctypes.string_at(source, size))
            else:
                ctypes.memmove(target, self.read(source, size), size)

        self.enqueue(stream, work)
