"""INT8 as Q/DQ, by ONNX Runtime's quantizer, from ranges that are collected once."""

from __future__ import annotations

import logging
import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from importlib import import_module
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from graphport.plugin import Conversion, Tensors, note
from graphport_onnx._options import Int8Options
from graphport_onnx._precision.network import Network, attribute, pruned
from graphport_onnx._precision.ranges import Range, Statistics
from graphport_onnx._precision.weights import Rewrite, is_depthwise, scaled
from graphport_onnx._runtime import import_runtime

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


class Int8:
    def __init__(
        self, graph: onnx.ModelProto, conversion: Conversion, batches: Sequence[Tensors]
    ) -> None:
        self._network = network = Network(graph)
        options = conversion.request.read(Int8Options)
        self._symmetric = conversion.capabilities.symmetric_int8
        # x86 without VNNI adds two uint8 x int8 products in 16 bits, which eight-bit weights
        # overflow. A file that passed here would then be wrong there.
        self._seven_bits = not (self._symmetric or options.full_range)
        # A compiler that adds the bias in float goes on in float up to the next layer's input.
        # Integer kernels need their output's range as well.
        self._inputs_only = conversion.capabilities.float_bias
        self._float_weights = conversion.capabilities.float_weights
        self._leading = network.before_heavy()
        self.layers = network.work(batches[0])
        obstacles = {name: _obstacle(network, node) for name, node in network.heavy.items()}
        self.pinned = {name: obstacle for name, obstacle in obstacles.items() if obstacle}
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
        for seen in network.watch(batches, self._statistics):
            for name, statistics in self._statistics.items():
                statistics.add(seen[name])
        for node in free:
            if not all(self._statistics[name].finite for name in self._tensors(node)):
                self.pinned[node.name] = "its values are not finite"
        self._ranges: dict[tuple[str, str], Range] = {}
        useful = [method for method in _METHODS if method != "equalized" or self._equalized]
        self.methods = [options.calibration_method] if options.calibration_method else useful

    def build(self, method: str, floats: Collection[str]) -> onnx.ModelProto:
        import_runtime()
        tools = import_module("onnxruntime.quantization")
        calibration = import_module("onnxruntime.quantization.calibrate")
        network, left = self._network, {*floats, *self.pinned}
        layers = [node for name, node in network.heavy.items() if name not in left]
        folded = [each for node in layers if (each := self._folded_activation(node))]
        graph, ends = self._prepared(layers, method)
        ranges = {name: tuple(np.array(end, np.float32) for end in ends[name]) for name in ends}
        graph.graph.value_info.extend(
            helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
            for name in sorted(set(ranges) - network.outputs - {i.name for i in graph.graph.input})
        )
        kinds = sorted({node.op_type for node in (*layers, *folded)})
        quantizer = tools.QDQQuantizer(
            graph,
            per_channel=True,
            reduce_range=self._seven_bits,
            weight_qType=tools.QuantType.QInt8,
            activation_qType=tools.QuantType.QInt8 if self._symmetric else tools.QuantType.QUInt8,
            tensors_range=calibration.TensorsData(tools.CalibrationMethod.MinMax, ranges),
            nodes_to_quantize=[node.name for node in (*layers, *folded)],
            nodes_to_exclude=[],
            op_types_to_quantize=kinds,
            extra_options={
                "ActivationSymmetric": self._symmetric,
                "WeightSymmetric": True,
                "AddQDQPairToWeight": self._float_weights,
                "QuantizeBias": not self._inputs_only,
                "OpTypesToExcludeOutputQuantization": kinds if self._inputs_only else [],
                "TensorQuantOverrides": _whole_tensors(graph, {node.name for node in layers})
                | _full_range_overrides(
                    graph, {node.name for node in layers if self._can_use_full_range(node)}
                ),
            },
        )
        with _root_logger_left_alone():
            quantized: onnx.ModelProto = quantizer.quantize_model()
        quantized.graph.ClearField("value_info")
        _keep_float(quantized, left, {node.name for node in layers}, self._inputs_only)
        return pruned(quantized)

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
        activation = self._folded_activation(layer)
        return [*names, *layer.output, *(activation.output if activation else ())]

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

    def _prepared(
        self, layers: Sequence[onnx.NodeProto], method: str
    ) -> tuple[onnx.ModelProto, dict[str, Range]]:
        """The graph to quantize, and the range of each tensor that is rounded in it."""
        equalized = self._equalized if method == "equalized" else {}
        spans = {name: each for name, (each, _) in equalized.items()}
        rewrite = Rewrite(self._network, spans)
        ranges = {scaled(name): ends for name, (_, ends) in equalized.items()}
        for node in layers:
            ranges |= {name: self._range(name, method) for name in self._tensors(node)}
            last = self._equalizable_end(node)
            last = last if last and last.output[0] in spans else None
            means = self._statistics[node.input[0]].means if node.op_type == "Conv" else None
            levels = 64 if self._seven_bits and not self._can_use_full_range(node) else 127
            rewrite.layer(node.name, means, last.name if last else None, levels)
            if last:
                ranges[node.output[0]] = ranges[scaled(last.output[0])]
        present = {
            name for node in rewrite.graph.graph.node for name in (*node.input, *node.output)
        }
        return rewrite.graph, {name: ends for name, ends in ranges.items() if name in present}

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
        heavy = (node for node in network.readers[last.output[0]] if node.name in network.heavy)
        return last if all(is_depthwise(network, node) for node in heavy) else None


@contextmanager
def _root_logger_left_alone() -> Iterator[None]:
    """The quantizer logs to the root logger, which would configure it if it had no handler."""
    handler = logging.NullHandler()
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)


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


def _whole_tensors(graph: onnx.ModelProto, layers: Collection[str]) -> dict[str, Any]:
    """One scale for the constants of a MatMul that are not a matrix of columns."""
    ranks = {tensor.name: len(tensor.dims) for tensor in graph.graph.initializer}
    return {
        name: [{"symmetric": True}]
        for node in graph.graph.node
        if node.op_type == "MatMul" and node.name in layers
        for place, name in enumerate(node.input)
        if name in ranks and (place, ranks[name]) != (1, 2)
    }


def _full_range_overrides(graph: onnx.ModelProto, layers: Collection[str]) -> dict[str, Any]:
    weights = (node.input[1] for node in graph.graph.node if node.name in layers)
    return {name: [{"axis": 0, "reduce_range": False}] for name in weights}


def _keep_float(
    graph: onnx.ModelProto, floats: Collection[str], layers: Collection[str], inputs_only: bool
) -> None:
    """Let float layers read what has not been rounded, and stay float when they are loaded."""
    makers = {name: node for node in graph.graph.node for name in node.output}
    for node in list(graph.graph.node):
        for place, name in enumerate(node.input if node.name in floats else ()):
            if name not in makers or makers[name].op_type != "DequantizeLinear":
                continue
            exact = makers[makers[name].input[0]].input[0]
            if inputs_only or exact not in makers or makers[exact].name not in layers:
                node.input[place] = exact
            else:
                # ONNX Runtime quantizes, unasked, any layer that stands between a DQ and a Q.
                node.input[place] = apart = f"{node.name}/float_{place}"
                graph.graph.node.append(helper.make_node("Sum", [name], [apart], apart))
