"""For converters that take a float graph and a table of scales, and no Q/DQ nodes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes.common import RemoveUnusedNodesPass

__all__ = ["Int8Layer", "Rounding", "without_rounding"]


@dataclass(frozen=True)
class Rounding:
    """A tensor is ``(integers - zero) * scale``, with integers from -128 to 127."""

    scale: float
    zero: int


@dataclass(frozen=True)
class Int8Layer:
    """A layer that is to be computed in INT8."""

    #: The name of its output, after any ReLU that ends it.
    output: str
    #: As the float graph has them. Each is a whole multiple of its output channel's scale.
    weights: NDArray[Any]
    scales: NDArray[Any]
    #: Of its input and of its output. The latter is None if the output stays in float.
    before: Rounding
    after: Rounding | None


def without_rounding(model: onnx.ModelProto) -> tuple[onnx.ModelProto, list[Int8Layer]]:
    """The float form of a ``model`` with Q/DQ nodes, and the layers that they stood around."""
    editable = ir.from_proto(model)
    graph = editable.graph
    layers: list[tuple[Any, ...]] = []
    for node in list(graph):
        source, weights = (_dequantizer(value) for value in [*node.inputs, None, None][:2])
        if node.op_type in ("Conv", "Gemm") and source and weights and _is_constant(weights):
            readers = node.outputs[0].consumers()
            last = next((each for each in readers if each.op_type == "QuantizeLinear"), None)
            after = _rounding(last) if last else None
            if last and after and after.zero == -128:  # this range did the work of a ReLU
                relu = ir.node("Relu", [node.outputs[0]])
                relu.outputs[0].name = f"{node.outputs[0].name}/relu"
                graph.insert_after(node, relu)
                last.replace_input_with(0, relu.outputs[0])
            output, scales = last.inputs[0] if last else node.outputs[0], _array(weights, 1)
            layers.append((output, _floats(weights), scales, _rounding(source), after))
    for node in [each for each in graph if each.op_type == "DequantizeLinear"]:
        (result,) = node.outputs
        if _is_constant(node):
            plain = ir.Value(name=f"{result.name}/float", const_value=ir.tensor(_floats(node)))
            graph.register_initializer(plain)
        else:
            plain = next(filter(None, node.predecessors()[0].inputs))
        if result.is_graph_output():
            plain.name, plain.shape, plain.type = result.name, result.shape, result.type
        ir.convenience.replace_all_uses_with(result, plain, replace_graph_outputs=True)
    RemoveUnusedNodesPass()(editable)
    return ir.to_proto(editable), [Int8Layer(value.name, *rest) for value, *rest in layers]


def _dequantizer(value: ir.Value | None) -> ir.Node | None:
    node = value.producer() if value else None
    return node if node and node.op_type == "DequantizeLinear" else None


def _is_constant(node: ir.Node) -> bool:
    return bool(node.inputs[0] and ir.convenience.get_const_tensor(node.inputs[0]) is not None)


def _array(node: ir.Node, place: int) -> NDArray[Any]:
    value = node.inputs[place] if place < len(node.inputs) else None
    tensor = ir.convenience.get_const_tensor(value) if value else None
    return np.zeros((), np.uint8) if tensor is None else tensor.numpy()


def _rounding(node: ir.Node) -> Rounding:
    zero = _array(node, 2)
    return Rounding(_array(node, 1).item(), zero.item() - 128 * (zero.dtype == np.uint8))


def _floats(node: ir.Node) -> NDArray[Any]:
    integers, scale, zero = (_array(node, place) for place in range(3))
    axis = node.attributes.get_int("axis", 1) % max(integers.ndim, 1)
    shape = [-1 if each == axis else 1 for each in range(integers.ndim)]
    return np.asarray(
        (integers.astype(np.int64) - zero.reshape(shape)) * scale.reshape(shape), "f4"
    )
