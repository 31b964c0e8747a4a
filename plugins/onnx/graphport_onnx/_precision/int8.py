"""INT8 as Q/DQ, from ranges that are collected once."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from copy import deepcopy
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from graphport.plugin import Conversion, Tensors, note
from graphport_onnx._options import Int8Options
from graphport_onnx._precision.network import Network, attribute
from graphport_onnx._precision.qdq import Grid, Piece, assemble
from graphport_onnx._precision.ranges import Observed, Range, Statistics
from graphport_onnx._precision.weights import (
    for_scaled_input,
    is_depthwise,
    mean_shift,
    per_channel,
)

_METHODS = ("mse", "equalized", "minmax", "percentile", "mean-max")
_ANY: Range = (-math.inf, math.inf)
#: Outside these, an activation's value changes by less than 0.003.
_SATURATING: dict[str, Range] = {
    "Relu": (0, math.inf),
    "HardSwish": (-3, math.inf),
    "Gelu": (-4, math.inf),
    "Mish": (-8, math.inf),
    "Tanh": (-4, 4),
    "Sigmoid": (-8, 8),
}
_SILU: Range = (-8, math.inf)
#: Integer kernels give a sigmoid this grid and no other.
_GATE = Grid(np.array(1 / 256, np.float32), np.array(0, np.uint8))
#: Calibration holds all of a sample's tensors. Larger ones are taken one at a time.
_MOST_VALUES_IN_PARALLEL = 100_000_000


class Int8:
    def __init__(
        self, graph: onnx.ModelProto, conversion: Conversion, batches: Sequence[Tensors]
    ) -> None:
        self._network = network = Network(graph)
        options, able = conversion.request.read(Int8Options), conversion.capabilities
        self._symmetric = able.symmetric_int8
        # x86 without VNNI adds two uint8 x int8 products in 16 bits, which eight-bit weights
        # overflow. A file that passed here would then be wrong there.
        self._seven_bits = not (self._symmetric or options.full_range or able.full_range_int8)
        self._rounds_silu = able.int8_silu
        # A compiler that adds the bias in float goes on in float up to the next layer's input.
        # Integer kernels need their output's range as well.
        self._inputs_only = able.float_bias
        self._float_weights = able.float_weights
        self._leading = network.before_heavy()
        shapes = network.shapes(batches[0])
        self.layers = network.work(shapes)
        obstacles = {name: self._obstacle(node) for name, node in network.heavy.items()}
        self.pinned = {name: obstacle for name, obstacle in obstacles.items() if obstacle}
        for name, node in network.heavy.items():
            if node.op_type not in (able.int8_operators or {node.op_type}):
                self.pinned[name] = "has no INT8 form on this backend"
        kept = network.user_float_layers(conversion)
        self.pinned |= {name: why for name, why in kept.items() if name in self.layers}
        if others := sorted({network.nodes[name].op_type for name in kept.keys() - self.layers}):
            note(
                f"--keep-float changes nothing for {', '.join(others)}: INT8 is chosen for each "
                "convolution and matrix product, so name those."
            )

        free = [node for name, node in network.heavy.items() if name not in self.pinned]
        planar = {t for node in free if node.op_type == "Conv" for t in self._tensors(node)}
        self._statistics = {t: Statistics(t in planar) for n in free for t in self._tensors(n)}

        def observe(seen: Tensors) -> list[Observed]:
            return [each.observe(seen[name]) for name, each in self._statistics.items()]

        small = sum(math.prod(shape) for shape in shapes.values()) < _MOST_VALUES_IN_PARALLEL
        for sample in network.summaries(batches, self._statistics, observe, small):
            for statistics, observed in zip(self._statistics.values(), sample, strict=True):
                statistics.add(observed)
        for node in free:
            if not all(self._statistics[name].finite for name in self._tensors(node)):
                self.pinned[node.name] = "its values are not finite"
        self._ranges: dict[tuple[str, str], Range] = {}
        self._pieces: dict[tuple[str, str], Piece] = {}
        self.methods = self._methods(options.calibration_method)

    def _methods(self, asked: str | None) -> Sequence[str]:
        return [asked] if asked else [m for m in _METHODS if m != "equalized" or self._equalized]

    def build(self, method: str, floats: Collection[str]) -> onnx.ModelProto:
        left = {*floats, *self.pinned}
        layers = [name for name in self._network.heavy if name not in left]
        for name in layers:
            if (name, method) not in self._pieces:
                self._pieces[name, method] = self._piece(self._network.heavy[name], method)
        pieces = {name: self._pieces[name, method] for name in layers}
        return assemble(self._network, pieces, self._inputs_only)

    def _obstacle(self, layer: onnx.NodeProto) -> str | None:
        return _obstacle(self._network, layer)

    def _piece(self, original: onnx.NodeProto, method: str) -> Piece:
        """A layer in INT8, with constants of its own and with its folded activation."""
        network, piece, layer = self._network, Piece(), deepcopy(original)
        activation = deepcopy(self._folded_activation(original))
        equalized = self._equalized if method == "equalized" else {}
        levels = 64 if self._seven_bits and not self._can_use_full_range(layer) else 127
        own = {
            place: numpy_helper.to_array(network.constants[name])
            for place, name in enumerate(layer.input)
            if name in network.constants
        }
        ranges = {name: self._range(name, method) for name in self._tensors(original)}
        source, result = layer.input[0], (activation or layer).output[0]
        spread = None
        if layer.op_type == "Conv":
            means = self._statistics[source].means
            if source in equalized and is_depthwise(network, layer):
                spans, ends = equalized[source]
                own[1], means = for_scaled_input(own[1], spans), means / spans
                layer.input[0] = _scaled(source)
                piece.multiply(source, 1 / per_channel(spans, own[1].ndim - 1), layer.input[0])
                del ranges[source]
                ranges[layer.input[0]] = ends
            if 2 in own:
                own[2] = own[2] - mean_shift(own[1], means, levels)
            if result in equalized and self._equalizable_end(original):
                spread, ends = equalized[result]
                own |= {n: own[n] / per_channel(spread, own[n].ndim) for n in own}
                (activation or layer).output[0] = _scaled(result)
                del ranges[result]
                ranges[_scaled(result)] = ends
        if activation and self._symmetric:
            ranges[layer.output[0]] = ranges[activation.output[0]]
        elif activation:  # the range starts at zero, which does its work
            layer.output[0], activation = activation.output[0], None
        piece.rounded = {name: Grid.of_range(ranges[name], self._symmetric) for name in ranges}
        if silu := self._rounded_silu(original):
            piece.rounded[silu[0]] = _GATE
        self._store(piece, layer, {place: np.float32(own[place]) for place in own}, levels)
        piece.nodes += [layer, activation] if activation else [layer]
        if spread is not None:
            piece.multiply(_scaled(result), per_channel(spread, own[1].ndim - 1), result)
        return piece

    def _store(
        self, piece: Piece, layer: onnx.NodeProto, constants: Mapping[int, Any], levels: int
    ) -> None:
        """Let the layer read these, by their places among its inputs."""
        grids = {
            place: Grid.of_weights(values, _channel_axis(layer, place, values.ndim), levels)
            for place, values in constants.items()
            if place < 2
        }
        if 2 in constants and not self._inputs_only:
            grids[1], grids[2] = grids[1].with_bias(constants[2], piece.rounded[layer.input[0]])
        for place, values in constants.items():
            name, as_floats = f"{layer.name}/constant_{place}", self._float_weights and place < 2
            layer.input[place] = (
                piece.stored(np.asarray(values), name, grids[place], as_floats)
                if place in grids
                else piece.constant(values, name)
            )

    def _can_use_full_range(self, layer: onnx.NodeProto) -> bool:
        """Kernels for a filter on each channel widen their products, and so cannot saturate."""
        network = self._network
        return is_depthwise(network, layer) and (
            network.constants[layer.input[1]].dims[0] == attribute(layer, "group", 1)
        )

    def _tensors(self, layer: onnx.NodeProto) -> list[str]:
        """The tensors that are rounded for a layer's sake."""
        names = [name for name in layer.input[:2] if name not in self._network.constants]
        if self._inputs_only:
            return names
        result = (self._folded_activation(layer) or layer).output
        return [*names, *result, *self._rounded_silu(layer)[1:]]

    def _rounded_silu(self, layer: onnx.NodeProto) -> tuple[str, ...]:
        """The sigmoid and the product of a SiLU after the layer, if they are to be rounded."""
        if not self._rounds_silu or self._unclipped_range(layer.output[0]) != _SILU:
            return ()
        readers = {node.op_type: node for node in self._network.readers[layer.output[0]]}
        return readers["Sigmoid"].output[0], readers["Mul"].output[0]

    def _folded_activation(self, layer: onnx.NodeProto) -> onnx.NodeProto | None:
        """A ReLU or ReLU6 that the output's range does the work of."""
        network, output = self._network, layer.output[0]
        readers = network.readers[output]
        if self._inputs_only or len(readers) != 1 or output in network.outputs:
            return None
        (reader,) = readers
        if reader.op_type == "Clip" and all(name in network.constants for name in reader.input[1:]):
            lowest = [numpy_helper.to_array(network.constants[name]) for name in reader.input[1:2]]
            return reader if lowest == [0] else None
        return reader if reader.op_type == "Relu" else None

    def _range(self, name: str, method: str) -> Range:
        if (name, method) not in self._ranges:
            # At the network's end the rare, high values are the results, so none is cut off.
            inner = name in self._leading and name not in self._network.outputs
            self._ranges[name, method] = self._statistics[name].range(
                method if inner else "minmax",
                self._symmetric,
                self._unclipped_range(name) if inner else _ANY,
            )
        return self._ranges[name, method]

    def _unclipped_range(self, name: str) -> Range:
        readers = {node.op_type: node for node in self._network.readers[name]}
        if len(readers) != len(self._network.readers[name]):
            return _ANY
        if set(readers) == {"Sigmoid", "Mul"}:
            gate = readers["Sigmoid"].output[0]
            return _SILU if gate in readers["Mul"].input else _ANY
        return _SATURATING.get(next(iter(readers)), _ANY) if len(readers) == 1 else _ANY

    @cached_property
    def _equalized(self) -> dict[str, tuple[Any, Range]]:
        """Channels can differ a hundredfold, and then one range leaves most of them no bits."""
        network, names = self._network, set()
        for node in (node for name, node in network.heavy.items() if name not in self.pinned):
            if is_depthwise(network, node):
                names.add(node.input[0])
            if last := self._equalizable_end(node):
                names.add(last.output[0])
        found = {
            name: self._statistics[name].equalized(self._symmetric, self._unclipped_range(name))
            for name in sorted(names & self._leading - network.outputs)
        }
        return {name: each for name, each in found.items() if each}

    def _equalizable_end(self, layer: onnx.NodeProto) -> onnx.NodeProto | None:
        """The convolution or its ReLU, unless the next layer would round it as a whole anyway."""
        last, network = self._folded_activation(layer) or layer, self._network
        if self._inputs_only or layer.op_type != "Conv" or last.op_type == "Clip":
            return None
        if self._rounded_silu(layer):  # which a step in float would part from its layer
            return None
        heavy = (node for node in network.readers[last.output[0]] if node.name in network.heavy)
        return last if all(is_depthwise(network, node) for node in heavy) else None


def _obstacle(network: Network, node: onnx.NodeProto) -> str | None:
    constant = [name in network.constants for name in node.input if name]
    if node.op_type == "Einsum" or not all(map(network.is_float, node.input[:2])):
        return "has no INT8 form"
    if node.op_type == "MatMul":
        return "is constant" if all(constant) else None
    if constant[0] or not all(constant[1:]):
        return "its weights are computed"
    if node.op_type == "ConvTranspose" and attribute(node, "group", 1) > 1:
        return "has no INT8 form with groups"
    if node.op_type == "Gemm" and len(constant) == 3:
        width = network.constants[node.input[1]].dims[0 if attribute(node, "transB", 0) else 1]
        if list(network.constants[node.input[2]].dims) != [width]:
            return "its bias is not one for each channel"
    return None


def _channel_axis(layer: onnx.NodeProto, place: int, rank: int) -> int | None:
    """Of a layer's weights. None for the constants of a MatMul that are not a matrix of columns."""
    if layer.op_type == "MatMul":
        return 1 if (place, rank) == (1, 2) else None
    return 0 if layer.op_type == "Conv" or attribute(layer, "transB", 0) else 1


def _scaled(name: str) -> str:
    """The name of a tensor once each channel is divided by its own span."""
    return f"{name}/equalized"
