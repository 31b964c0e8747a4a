"""The same array operations as ``HostOps``, as nodes of a graph, for opsets from 11 up."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from graphport.graphs import GraphEditor
from graphport_vision._host_ops import cell_grid
from graphport_vision._image_model import Array


@dataclass(frozen=True)
class Symbol:
    """A float tensor of the graph, with arithmetic. Write it left of a constant."""

    editor: GraphEditor
    value: ir.Value

    def op(self, operator: str, *others: Any, **attributes: Any) -> Symbol:
        return Symbol(self.editor, self.editor.op(operator, self.value, *others, **attributes))

    def _with(self, operator: str, other: Any) -> Symbol:
        return self.op(
            operator, other.value if isinstance(other, Symbol) else np.asarray(other, np.float32)
        )

    def __add__(self, other: Any) -> Symbol:
        return self._with("Add", other)

    def __sub__(self, other: Any) -> Symbol:
        return self._with("Sub", other)

    def __mul__(self, other: Any) -> Symbol:
        return self._with("Mul", other)


class GraphOps:
    """What does not depend on the input stays a numpy array, and ends up as one constant."""

    def __init__(self, editor: GraphEditor) -> None:
        self._editor = editor

    def rows(self, feature_map: Symbol, width: int) -> Symbol:
        return feature_map.op("Transpose", perm=[0, 2, 3, 1]).op("Reshape", [0, -1, width])

    def cells(self, feature_map: Symbol, anchors: int) -> Symbol | Array:
        shape = feature_map.value.shape
        assert shape is not None
        height, width = shape[2], shape[3]
        if isinstance(height, int) and isinstance(width, int):
            return cell_grid(height, width, anchors)
        editor = self._editor

        def steps(axis: int, arranged: list[int], towards: list[float]) -> Symbol:
            length = editor.op("Gather", editor.op("Shape", feature_map.value), axis)
            indices = Symbol(editor, editor.cast(editor.op("Range", 0, length, 1), "float32"))
            return indices.op("Reshape", arranged) * np.tile(towards, (anchors, 1))

        grid = steps(3, [1, -1, 1, 1], [1, 0]) + steps(2, [-1, 1, 1, 1], [0, 1])
        return grid.op("Reshape", [-1, 2])

    def split_last(self, array: Symbol, groups: int, width: int) -> Symbol:
        return array.op("Reshape", [0, 0, groups, width])

    def part(self, array: Symbol, start: int, end: int) -> Symbol:
        return Symbol(self._editor, self._editor.slice(array.value, -1, start, end))

    def join(self, arrays: Sequence[Any], axis: int = -1) -> Symbol | Array:
        if not any(isinstance(array, Symbol) for array in arrays):
            return np.concatenate(arrays, axis=axis)
        values = [array.value if isinstance(array, Symbol) else array for array in arrays]
        return Symbol(self._editor, self._editor.op("Concat", *values, axis=axis))

    def dot(self, array: Symbol, weights: Array) -> Symbol:
        return array.op("MatMul", weights)

    def sigmoid(self, array: Symbol) -> Symbol:
        return array.op("Sigmoid")

    def softmax(self, array: Symbol) -> Symbol:
        return array.op("Softmax", axis=-1)
