"""Which of LiteRT's tensors holds each of the graph's. ONNX has channels first, LiteRT last."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from graphport_litert._flatbuffer import Grid, ModelWriter, Tensor
from graphport_onnx.fixed import FixedGraph, Node, Quantized, unsupported

RUNTIME = "LiteRT"
CHANNELS_LAST, CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)
T = TypeVar("T")


def ordered(values: Sequence[T], last: bool) -> tuple[T, ...]:
    """Something for each axis, in the layout with channels ``last`` or in the graph's own."""
    return tuple(values[axis] for axis in CHANNELS_LAST) if last else tuple(values)


def axis_in(axis: int, last: bool) -> int:
    return CHANNELS_LAST.index(axis) if last else axis


def grid_of(quantized: Quantized) -> Grid:
    """LiteRT has int8 where ONNX has uint8."""
    return Grid(quantized.scale, int(quantized.zero) - 128 * (quantized.zero.dtype == np.uint8))


def require(node: Node, holds: object, otherwise: str) -> None:
    if not holds:
        raise unsupported(RUNTIME, f"{node.op} with {otherwise} (node {node.name!r})")


class Lowering:
    """A tensor stays in the layout that it was made in, until an operator needs the other."""

    def __init__(self, graph: FixedGraph, writer: ModelWriter) -> None:
        self.graph, self.writer = graph, writer
        #: By name, and by whether the channels are last. The first is the one that was made.
        self._held: dict[str, dict[bool, Tensor]] = {}

    def add_input(self, name: str, last: bool) -> Tensor:
        tensor = Tensor(ordered(self.graph.shapes[name], last), self.graph.dtypes[name])
        self.hold(name, tensor, last)
        return tensor

    def hold(self, name: str, tensor: Tensor, last: bool) -> None:
        self._held[name] = {last: tensor}

    def holds(self, name: str) -> bool:
        return name in self._held

    def is_last(self, *names: str) -> bool:
        """Whether any of these was made with its channels last."""
        return any(next(iter(self._held.get(name, ())), False) for name in names)

    def read(self, name: str, last: bool = False) -> Tensor:
        """With channels ``last``, a tensor of fewer axes gets four, as it would by broadcasting."""
        shape = (1,) * (4 - len(self.graph.shapes[name])) + self.graph.shapes[name]
        if (values := self.values(name)) is not None:
            values = values.reshape(shape).transpose(CHANNELS_LAST) if last else values
            return self.writer.constant(values)
        held = self._held[name]
        if last not in held:
            other = held[not last]
            other = other if len(other.shape) == 4 else self.writer.reshape(other, shape)
            held[last] = self.writer.transpose(other, CHANNELS_LAST if last else CHANNELS_FIRST)
        return held[last]

    def values(self, name: str) -> Any:
        """A constant's values, dequantized if need be. None for any other tensor."""
        stored = self.graph.dequantized(name)
        if not (stored and stored.integers in self.graph.constants):
            return self.graph.constants.get(name)
        integers = self.graph.constants[stored.integers].astype(np.int64)
        shape = [-1 if axis == stored.axis else 1 for axis in range(integers.ndim)]
        return np.float32((integers - stored.zero.reshape(shape)) * stored.scale.reshape(shape))

    def settings(self, node: Node, place: int, default: Any = None) -> Any:
        """An input that must be a constant."""
        require(
            node,
            not node.input(place) or node.input(place) in self.graph.constants,
            "computed settings",
        )
        return self.graph.constants.get(node.input(place), default)

    def emit(
        self,
        node: Node,
        name: str,
        inputs: Sequence[Tensor | None],
        last: bool,
        options: Any = None,
    ) -> None:
        """An operator that makes the node's output."""
        (output,) = node.outputs
        shape, dtype = ordered(self.graph.shapes[output], last), self.graph.dtypes[output]
        self.hold(output, self.writer.add(name, inputs, shape, dtype, options=options), last)
