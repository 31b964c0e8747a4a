"""Other forms for what Rockchip's toolkit fails on."""

from __future__ import annotations

from pathlib import Path

import onnx
import onnx_ir as ir

from graphport_onnx.fixed import with_float_inputs


def adapted(model: Path) -> onnx.ModelProto:
    editable = ir.from_proto(with_float_inputs(model))  # it aborts on a cast of bytes
    for node in list(editable.graph):
        if node.op_type == "DequantizeLinear":
            _one_for_each_reader(editable.graph, node)
        elif node.op_type == "Mul":
            _as_convolution(editable.graph, node)
        elif node.op_type == "Min":  # which boards lack, though they have Max
            negated = [ir.node("Neg", [each]) for each in node.inputs]
            largest = ir.node("Max", [each.outputs[0] for each in negated])
            last = ir.node("Neg", largest.outputs)
            ir.convenience.replace_nodes_and_values(
                editable.graph, node, [node], [*negated, largest, last], node.outputs, last.outputs
            )
    return ir.to_proto(editable)


def _one_for_each_reader(graph: ir.Graph, node: ir.Node) -> None:
    """It fails on an INT8 layer that shares its DequantizeLinear with a float node."""
    (value,) = node.outputs
    for number, (reader, place) in enumerate(list(value.uses())[not value.is_graph_output() :]):
        twin = ir.node(node.op_type, node.inputs, node.attributes, name=f"{node.name}/{number}")
        twin.outputs[0].name = f"{node.outputs[0].name}/{number}"
        graph.insert_after(node, twin)
        reader.replace_input_with(place, twin.outputs[0])


def _as_convolution(graph: ir.Graph, node: ir.Node) -> None:
    """It crashes on the factors that equalize the channels of an INT8 layer."""
    source, constant = node.inputs
    near = {each.op_type for each in (*node.predecessors(), *node.successors())}
    if not (constant and constant.const_value and near & {"QuantizeLinear", "DequantizeLinear"}):
        return
    factors = constant.const_value.numpy()
    if factors.size > 1 and factors.shape[-3:] == (factors.size, 1, 1):
        weights = ir.val(f"{node.name}/w", const_value=ir.tensor(factors.reshape(-1, 1, 1, 1)))
        graph.register_initializer(weights)
        layer = ir.node("Conv", [source, weights], {"group": factors.size}, name=node.name)
        ir.convenience.replace_nodes_and_values(
            graph, node, [node], [layer], node.outputs, layer.outputs
        )
