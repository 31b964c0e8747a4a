"""The installed engine, through its C interface. It reads a table as data, and runs none of it."""

from __future__ import annotations

import ctypes
import weakref
from ctypes import POINTER, byref, c_char_p, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from itertools import count, takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphport.plugin import GraphportError, RequestError
from graphport_native._build import installed_engine

_BAD_SIZE, _NO_MEMORY, _DAMAGED = 2, 3, 4


class Results(ctypes.Structure):
    _fields_ = (
        ("detections", c_void_p),
        ("capacity", c_int),
        ("count", c_void_p),
        ("scores", c_void_p),
        ("decoded", c_void_p),
        ("maps", c_void_p),
    )


class Facts(ctypes.Structure):
    _fields_ = tuple(
        (name, c_int)
        for name in (
            "input_channels",
            "outputs",
            "classes",
            "keypoints",
            "has_keypoint_scores",
            "max_detections",
        )
    )


@cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(installed_engine()))
    library.engine_kernels.restype = c_char_p
    library.engine_open.argtypes = c_char_p, c_size_t, c_int, c_char_p, c_void_p
    library.engine_close.argtypes = (c_void_p,)
    library.engine_run.argtypes = c_void_p, c_void_p, c_int, c_int, c_int, POINTER(Results)
    library.engine_shapes.argtypes = c_void_p, c_int, c_int, c_void_p, c_void_p
    return library


def supported_kernels() -> list[str]:
    """Those that this CPU can run, the fastest first."""
    return [name.decode() for name in takewhile(bool, map(_library().engine_kernels, count()))]


class Engine:
    """Calls from several threads may overlap."""

    def __init__(self, table: bytes, threads: int, kernels: str | None) -> None:
        if kernels and kernels not in supported_kernels():
            raise RequestError(
                f"This CPU cannot run the kernels {kernels}.",
                f"Give one of: {', '.join(supported_kernels())}.",
            )
        self._table, self._handle = table, c_void_p()  # the engine reads the table in place
        name = kernels.encode() if kernels else None
        _check(_library().engine_open(table, len(table), threads, name, byref(self._handle)))
        self.close = weakref.finalize(self, _library().engine_close, self._handle)
        self.facts = Facts()
        _library().engine_facts(self._handle, byref(self.facts))

    def shapes(self, height: int, width: int) -> tuple[list[list[int]], int]:
        """Of each of the table's outputs, and the number of anchors."""
        shapes, anchors = np.zeros((self.facts.outputs, 3), np.int32), c_int64()
        _check(
            _library().engine_shapes(
                self._open(), width, height, shapes.ctypes.data, byref(anchors)
            )
        )
        return shapes.tolist(), anchors.value

    def run(self, image: NDArray[Any], results: Results) -> None:
        """``image`` is bytes [height, width, channels], or floats [channels, height, width]."""
        is_bytes = image.dtype == np.uint8
        height, width, channels = image.shape if is_bytes else np.roll(image.shape, -1).tolist()
        image = np.ascontiguousarray(image, np.uint8 if is_bytes else np.float32)
        _check(_DAMAGED * (channels != self.facts.input_channels))
        _check(
            _library().engine_run(self._open(), image.ctypes.data, is_bytes, width, height, results)
        )

    def _open(self) -> c_void_p | None:
        return self._handle if self.close.alive else None


def _check(status: int) -> None:
    if status == _NO_MEMORY:
        raise MemoryError
    if status == _BAD_SIZE:
        raise RequestError(
            "The network's maps do not fit together at this size of input.", "Give another size."
        )
    if status:
        raise GraphportError(
            "The model's table of layers is damaged, or does not fit the manifest.",
            "Copy the bundle again, or convert the source again.",
        )
