"""What decoding keypoints needs beside ``ArrayOps``, on the host and in a graph."""

from __future__ import annotations

import numpy as np

from graphport_vision._graph_ops import GraphOps, Symbol
from graphport_vision._host_ops import HostOps
from graphport_vision._image_model import Array


class HostPeaks(HostOps):
    """Axes are the last ones, and places are floats."""

    def place_of_largest(self, array: Array) -> Array:
        return np.asarray(array.argmax(-1, keepdims=True), np.float32)

    def take(self, array: Array, places: Array) -> Array:
        return np.take_along_axis(array, places.astype(np.intp), -1)

    def turned(self, planes: Array) -> Array:
        return planes.swapaxes(2, 3)

    def log(self, array: Array) -> Array:
        return np.asarray(np.log(array))


class GraphPeaks(GraphOps):
    """For arrays [B, K, N], and planes [B, K, H, W]."""

    def place_of_largest(self, array: Symbol) -> Symbol:
        places = array.op("ArgMax", axis=2, keepdims=1)
        return Symbol(array.editor, array.editor.cast(places.value, "float32"))

    def take(self, array: Symbol, places: Symbol) -> Symbol:
        return array.op("GatherElements", array.editor.cast(places.value, "int64"), axis=2)

    def turned(self, planes: Symbol) -> Symbol:
        return planes.op("Transpose", perm=[0, 1, 3, 2])

    def log(self, array: Symbol) -> Symbol:
        return array.op("Log")
