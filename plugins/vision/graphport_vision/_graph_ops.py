"""Helpers that build and read graphs: ``ArrayOps`` as nodes, for opsets from 11 up."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from graphport.graphs import GraphEditor, output_specs
from graphport.plugin import Conversion
from graphport_vision._description import Array
from graphport_vision._host_ops import HostOps

#: Height and width: numbers if they are fixed, and else a tensor of the two.
Grid = tuple[int, int] | ir.Value

_RESHAPES = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")
_COPIES = ("Cast", "Identity", *_RESHAPES)


def _operand(value: Any) -> Any:
    return value.value if isinstance(value, Symbol) else np.asarray(value, np.float32)


@dataclass(frozen=True)
class Symbol:
    """A float tensor of the graph, with arithmetic."""

    editor: GraphEditor
    value: ir.Value

    # Makes numpy leave `array + symbol` to us.
    __array_ufunc__ = None

    def op(self, operator: str, *others: Any, **attributes: Any) -> Symbol:
        return Symbol(self.editor, self.editor.op(operator, self.value, *others, **attributes))

    def __add__(self, other: Any) -> Symbol:
        return self.op("Add", _operand(other))

    def __sub__(self, other: Any) -> Symbol:
        return self.op("Sub", _operand(other))

    def __mul__(self, other: Any) -> Symbol:
        return self.op("Mul", _operand(other))

    def __truediv__(self, other: Any) -> Symbol:
        return self.op("Div", _operand(other))

    def __lt__(self, other: Any) -> Symbol:
        return self.op("Less", _operand(other))

    def __gt__(self, other: Any) -> Symbol:
        return self.op("Greater", _operand(other))

    __radd__ = __add__
    __rmul__ = __mul__


class GraphOps:
    """What does not depend on the input stays a numpy array, and ends up as one constant."""

    def __init__(self, editor: GraphEditor, always_sort: bool = False) -> None:
        self._editor = editor
        self._always_sort = always_sort

    def grid(self, feature_map: Symbol) -> Grid:
        shape = feature_map.value.shape
        if shape and isinstance(height := shape[2], int) and isinstance(width := shape[3], int):
            return height, width
        return self._editor.slice(self._editor.op("Shape", feature_map.value), 0, 2, 4)

    def cells(self, grid: Grid) -> Symbol | Array:
        if isinstance(grid, tuple):
            return HostOps().cells(grid)
        editor = self._editor

        def steps(axis: int, arranged: list[int], towards: list[float]) -> Symbol:
            indices = editor.op("Range", 0, editor.op("Gather", grid, axis), 1)
            return Symbol(editor, editor.cast(indices, "float32")).op("Reshape", arranged) * towards

        return (steps(1, [1, -1, 1], [1, 0]) + steps(0, [-1, 1, 1], [0, 1])).op(
            "Reshape", [-1, 1, 2]
        )

    def split_levels(
        self, array: Symbol, grids: Sequence[Grid], priors: Sequence[int]
    ) -> list[Symbol]:
        editor, levels = self._editor, []
        start: Any = np.array([0], np.int64)
        for grid, count in zip(grids, priors, strict=True):
            if isinstance(grid, tuple) and isinstance(start, np.ndarray):
                end: Any = start + grid[0] * grid[1] * count
            else:
                cells = editor.along("ReduceProd", self._tensor(grid), [0])
                end = editor.op("Add", start, editor.op("Mul", cells, count))
            levels.append(array.op("Slice", start, end, [1]))
            start = end
        return levels

    def neighbourhood_max(self, rows: Symbol, grid: Grid, window: int) -> Symbol:
        shape = self._editor.op("Concat", [0], self._tensor(grid), [-1], axis=0)
        planes = rows.op("Reshape", shape).op("Transpose", perm=[0, 3, 1, 2])
        pooled = planes.op("MaxPool", kernel_shape=[window] * 2, pads=[window // 2] * 4)
        return self.channels_last(pooled).op("Reshape", self._editor.op("Shape", rows.value))

    def kth_largest(self, array: Symbol, k: int, fill: float) -> Symbol:
        best, _ = self.best(array, k, fill, self._always_sort)
        return Symbol(self._editor, self._editor.along("ReduceMin", best.value, [1])).op(
            "Reshape", [0, 1, 1]
        )

    def kth_of_each_class(self, array: Symbol, k: int, fill: float) -> Symbol:
        columns = array.op("Transpose", perm=[0, 2, 1]).op("Pad", [0, 0, 0, 0, 0, k], float(fill))
        best, _ = self._editor.multi_op("TopK", 2, columns.value, [k], axis=2)
        return self.part(Symbol(self._editor, best), k - 1, k).op("Reshape", [0, 1, -1])

    def best(
        self, array: Symbol, k: int, fill: float, sort: bool = True
    ) -> tuple[Symbol, ir.Value]:
        """Each image's k largest values, and their places in its flattened array."""
        # Padded, since TopK fails on fewer than k values.
        values = array.op("Reshape", [0, -1]).op("Pad", [0, 0, 0, k], float(fill))
        best, places = self._editor.multi_op("TopK", 2, values.value, [k], axis=1, sorted=int(sort))
        return Symbol(self._editor, best), places

    def reshape(self, array: Symbol | Array, shape: Sequence[int]) -> Symbol | Array:
        return (
            array.op("Reshape", list(shape))
            if isinstance(array, Symbol)
            else HostOps().reshape(array, shape)
        )

    def channels_last(self, feature_map: Symbol) -> Symbol:
        return feature_map.op("Transpose", perm=[0, 2, 3, 1])

    def part(self, array: Symbol, start: int, end: int) -> Symbol:
        return Symbol(self._editor, self._editor.slice(array.value, -1, start, end))

    def join(self, arrays: Sequence[Any], axis: int = -1) -> Symbol | Array:
        if not any(isinstance(array, Symbol) for array in arrays):
            return np.concatenate(arrays, axis=axis)
        return Symbol(self._editor, self._editor.op("Concat", *map(_operand, arrays), axis=axis))

    def dot(self, array: Symbol, weights: Array) -> Symbol:
        return array.op("MatMul", weights)

    def clip(self, array: Symbol, low: Any, high: Any) -> Symbol:
        return array.op("Max", _operand(low)).op("Min", _operand(high))

    def largest(self, array: Symbol) -> Symbol:
        return Symbol(self._editor, self._editor.along("ReduceMax", array.value, [-1]))

    def where(self, condition: Symbol, chosen: Any, otherwise: Any) -> Symbol:
        return condition.op("Where", _operand(chosen), _operand(otherwise))

    def exp(self, array: Symbol) -> Symbol:
        return array.op("Exp")

    def log(self, array: Symbol) -> Symbol:
        return array.op("Log")

    def sqrt(self, array: Symbol) -> Symbol:
        return array.op("Sqrt")

    def sin(self, array: Symbol) -> Symbol:
        return array.op("Sin")

    def floor(self, array: Symbol) -> Symbol:
        return array.op("Floor")

    def sigmoid(self, array: Symbol) -> Symbol:
        return array.op("Sigmoid")

    def softmax(self, array: Symbol) -> Symbol:
        return array.op("Softmax", axis=-1)

    def _tensor(self, grid: Grid) -> ir.Value:
        return self._editor.constant(list(grid)) if isinstance(grid, tuple) else grid


def constant_of(value: ir.Value | None) -> Array | None:
    """The float32 values that a tensor stands for. None if they depend on an input."""
    if value is None:
        return None
    if (tensor := ir.convenience.get_const_tensor(value)) is not None:
        return np.asarray(tensor.numpy(), np.float32)
    node = value.producer()
    if node is None or node.op_type not in ("Cast", "Identity", "DequantizeLinear"):
        return None
    given = [constant_of(each) for each in node.inputs if each is not None]
    arrays = [each for each in given if each is not None]
    if len(arrays) < len(given):
        return None
    if node.op_type != "DequantizeLinear":
        return arrays[0]
    levels, scale, zero = (*arrays, np.zeros((), np.float32))[:3]
    axis = node.attributes.get_int("axis", 1) % max(levels.ndim, 1)
    shape = [-1 if place == axis else 1 for place in range(levels.ndim)]
    return np.asarray((levels - zero.reshape(shape)) * scale.reshape(shape), np.float32)


def keep_first(graph: onnx.ModelProto, conversion: Conversion, count: int = 1) -> onnx.ModelProto:
    """The other outputs, which are for verification alone, become inner tensors of their names."""
    editor = GraphEditor(onnx.shape_inference.infer_shapes(graph), "choices")
    specs = output_specs(graph)
    for spec in specs[count:]:
        _keep_alive(editor, spec.name)
    editor.set_outputs([(editor[spec.name], spec) for spec in specs[:count]])
    return editor.finish()


def _keep_alive(editor: GraphEditor, name: str) -> None:
    """A tensor stays only if the network reads it, which may read what it is a copy of instead:
    at reduced precision a narrower one, after simplification one of another shape, or both.
    """
    copy = value = editor[name]
    if value.uses():
        return
    reshaped = False
    while (node := copy.producer()) and node.op_type in _COPIES and (source := node.inputs[0]):
        reshaped |= node.op_type in _RESHAPES
        if readers := [
            u for u in source.uses() if u.node is not node and u.node.op_type != "Shape"
        ]:
            again = editor.op("Cast", value, to=int(source.dtype or value.dtype or 0))
            if reshaped:
                again = editor.op("Reshape", again, editor.op("Shape", source))
            for reader, place in readers:
                reader.replace_input_with(place, again)
            return
        copy = source
