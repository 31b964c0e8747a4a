"""Q/DQ in pieces: each layer is quantized once, and any choice of layers is put together quickly.

ONNX Runtime's quantizer goes through all weights for each graph, which a search cannot wait for.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from graphport_onnx._precision.network import Network
from graphport_onnx._precision.ranges import Range
from graphport_onnx._runtime import reads

_TINY = np.finfo(np.float32).tiny
#: With a little room for rounding.
_LARGEST_BIAS = np.iinfo(np.int32).max / 1.0001


@dataclass(frozen=True)
class Grid:
    """The values that a tensor is rounded to. With an axis, each channel has its own."""

    scale: NDArray[Any]
    zero: NDArray[Any]
    axis: int | None = None

    @classmethod
    def of_range(cls, ends: Range, symmetric: bool) -> Grid:
        low, high = float(np.float32(min(ends[0], 0))), float(np.float32(max(ends[1], 0)))
        scale = max(-low, high) / 127 if symmetric else (high - low) / 255
        scale = scale if scale >= _TINY else 1
        zero = np.array(0, np.int8) if symmetric else np.array(round(-low / scale), np.uint8)
        return cls(np.array(scale, np.float32), zero)

    @classmethod
    def of_weights(cls, weights: NDArray[Any], axis: int | None, levels: int) -> Grid:
        others = tuple(each for each in range(weights.ndim) if each != axis)
        scale = np.abs(weights).max(others, initial=0).astype(np.float64) / levels
        scale = np.where(scale >= _TINY, scale, 1).astype(np.float32)
        return cls(scale, np.zeros(scale.shape, np.int8), axis)

    def with_bias(self, bias: NDArray[Any], source: Grid) -> tuple[Grid, Grid]:
        """The grids of these weights and of their bias, which must fit 32 bits."""
        least = np.abs(bias) / _LARGEST_BIAS / source.scale.astype(np.float64)
        scale = np.maximum(self.scale, least).astype(np.float32)
        own = Grid(scale * source.scale, np.zeros(scale.shape, np.int32), 0)
        return Grid(scale, self.zero, self.axis), own

    def integers(self, values: NDArray[Any]) -> NDArray[Any]:
        """For a grid whose zero point is 0."""
        shape = [-1 if each == self.axis else 1 for each in range(values.ndim)]
        scale = np.maximum(self.scale.reshape(shape), _TINY)
        exact = values.astype(np.float64) if self.zero.dtype == np.int32 else values
        limits = np.iinfo(self.zero.dtype)
        return np.asarray(np.round(exact / scale).clip(limits.min, limits.max), self.zero.dtype)


@dataclass
class Piece:
    """Nodes in their order, with the constants that they bring."""

    nodes: list[onnx.NodeProto] = field(default_factory=list)
    constants: list[onnx.TensorProto] = field(default_factory=list)
    #: The tensors that it needs rounded, wherever they are made.
    rounded: dict[str, Grid] = field(default_factory=dict)

    def constant(self, values: NDArray[Any], name: str) -> str:
        self.constants.append(numpy_helper.from_array(values, name))
        return name

    def multiply(self, source: str, factors: NDArray[Any], result: str) -> None:
        inputs = [source, self.constant(factors.astype(np.float32), f"{result}/factors")]
        self.nodes.append(helper.make_node("Mul", inputs, [result], f"{result}/Mul"))

    def stored(self, values: NDArray[Any], name: str, grid: Grid, as_floats: bool) -> str:
        """A constant that is read through a DQ. ``as_floats`` puts a Q before that."""
        if as_floats:
            return self.round(self.constant(values, name), name, grid)
        self.constant(grid.integers(values), f"{name}/quantized")
        return self.round(None, name, grid)

    def round(self, source: str | None, name: str, grid: Grid, result: str = "") -> str:
        """The nodes from ``source`` to what is returned: a Q and a DQ. With no source, the DQ."""
        integers, result = f"{name}/quantized", result or f"{name}/rounded"
        steps = [
            self.constant(grid.scale, f"{name}/scale"),
            self.constant(grid.zero, f"{name}/zero_point"),
        ]
        axis: dict[str, Any] = {} if grid.axis is None else {"axis": grid.axis}
        for kind, start, end in (("Quantize", source, integers), ("Dequantize", integers, result)):
            if start:
                node = helper.make_node(
                    f"{kind}Linear", [start, *steps], [end], f"{name}/{kind}Linear", **axis
                )
                self.nodes.append(node)
        return result


def assemble(network: Network, pieces: Mapping[str, Piece], inputs_only: bool) -> onnx.ModelProto:
    """The network with these pieces in the place of the layers that they are named after."""
    grids = {name: grid for piece in pieces.values() for name, grid in piece.rounded.items()}
    whole, body = Piece(), network.graph.graph
    #: By tensor: its names before and after rounding.
    exact, rounded = {}, {}
    for name in (value.name for value in body.input if value.name in grids):
        exact[name], rounded[name] = name, whole.round(name, name, grids[name])
    makers: dict[str, str] = {}
    for original in _with_pieces(network, pieces):
        if original.output[0] in makers:  # by an earlier piece
            continue
        node = deepcopy(original)
        makers |= dict.fromkeys(filter(None, node.output), node.name)
        for place, name in enumerate(original.input):
            if name not in rounded:
                continue
            if node.name in pieces or node.name not in network.heavy:
                node.input[place] = rounded[name]
            elif inputs_only or makers.get(name) not in pieces:
                node.input[place] = exact[name]
            else:
                # ONNX Runtime quantizes, unasked, any layer that stands between a DQ and a Q.
                node.input[place] = apart = f"{node.name}/float_{place}"
                whole.nodes.append(helper.make_node("Sum", [rounded[name]], [apart], apart))
        whole.nodes.append(node)
        for place, name in enumerate(original.output):
            if name in grids:
                last = name in network.outputs
                node.output[place] = exact[name] = f"{name}/exact" if last else name
                rounded[name] = whole.round(exact[name], name, grids[name], name if last else "")
    brought = (each for piece in (*pieces.values(), whole) for each in piece.constants)
    return _model(network, whole.nodes, network.constants | {each.name: each for each in brought})


def _with_pieces(network: Network, pieces: Mapping[str, Piece]) -> Iterable[onnx.NodeProto]:
    for name, node in network.nodes.items():
        yield from pieces[name].nodes if name in pieces else [node]


def _model(
    network: Network, nodes: Sequence[onnx.NodeProto], constants: Mapping[str, onnx.TensorProto]
) -> onnx.ModelProto:
    """Without what nothing reads."""
    model = deepcopy(network.shell)
    needed, kept = {value.name for value in (*model.graph.input, *model.graph.output)}, []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.output):
            needed.update(reads(node))
            kept.append(node)
    model.graph.node.extend(reversed(kept))
    model.graph.initializer.extend(each for name, each in constants.items() if name in needed)
    return model
