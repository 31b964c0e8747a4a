"""Other forms for what pnnx converts wrongly, or crashes on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

#: Each place becomes a layer.
_MOST_PLACES = 1024


def adapted(graph: onnx.ModelProto) -> onnx.ModelProto:
    model = ir.from_proto(graph)
    for node in list(model.graph):
        (source, *_), result = node.inputs or [None], node.outputs[0]
        if result.dtype == ir.DataType.UINT8:  # ncnn holds pixels as floats
            result.dtype = ir.DataType.FLOAT
            if node.op_type == "Cast":
                node.attributes["to"] = ir.AttrInt64("to", ir.DataType.FLOAT)
        if node.op_type == "Identity" and source and source.is_graph_output():
            _replace(node, [ir.node("Max", [source, source])])
        elif (picked := _picked(node)) and 1 < len(picked[1]) <= _MOST_PLACES:
            _replace(node, _as_slices(model.graph, node, *picked))
    return onnx.shape_inference.infer_shapes(ir.to_proto(model))


def _picked(node: ir.Node) -> tuple[int, Sequence[int]] | None:
    """The axis and the places of a Gather from a list, or of a Slice that goes backwards."""
    if node.op_type not in ("Gather", "Slice") or not (node.inputs[0] and node.inputs[0].shape):
        return None
    shape: Any = node.inputs[0].shape
    tensors = (ir.convenience.get_const_tensor(each) if each else None for each in node.inputs[1:])
    match node.op_type, [None if each is None else each.numpy().tolist() for each in tensors]:
        case "Gather", [[int(), *_] as places] if shape.is_static():
            axis = node.attributes.get_int("axis", 0)
            return axis, [place % shape[axis] for place in places]
        case "Slice", [[start], [end], [axis], [step]] if step < 0 and shape.is_static():
            return axis, range(shape[axis])[start:end:step]
    return None


def _as_slices(graph: ir.Graph, node: ir.Node, axis: int, places: Sequence[int]) -> list[ir.Node]:
    numbers = {}
    for number in {axis, *places, *(place + 1 for place in places)}:
        name = f"{node.outputs[0].name}/{number}"
        numbers[number] = ir.Value(name=name, const_value=ir.tensor(np.array([number], np.int64)))
        graph.register_initializer(numbers[number])
    bounds = ([numbers[n] for n in (place, place + 1, axis)] for place in places)
    slices = [ir.node("Slice", [node.inputs[0], *each]) for each in bounds]
    return [*slices, ir.node("Concat", [each.outputs[0] for each in slices], {"axis": axis})]


def _replace(node: ir.Node, nodes: Sequence[ir.Node]) -> None:
    assert node.graph
    ir.convenience.replace_nodes_and_values(
        node.graph, node, [node], nodes, node.outputs, nodes[-1].outputs
    )
