"""Averages over large maps, in a form that keeps their precision.

ONNX Runtime adds a map's cells one after another in float32. Over 80 x 80 cells that is off by
3e-5, which grew to 1e-4 at the outputs of a trained RTMDet. A mean of the rows' means keeps each
sum short.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

import onnx

from graphport.graphs import opset_of, outline
from graphport.plugin import Conversion

_SMALL_MAP = 8 * 8
_AXES_ARE_AN_INPUT_FROM = 18


def exact_means(graph: onnx.ModelProto, conversion: Conversion) -> onnx.ModelProto:
    constants = {tensor.name: tensor for tensor in graph.graph.initializer}
    constants |= {
        n.output[0]: n.attribute[0].t for n in graph.graph.node if n.op_type == "Constant"
    }
    means = {node.output[0] for node in graph.graph.node if _averages_a_map(node, constants)}
    if not means:
        return graph
    inferred = onnx.shape_inference.infer_shapes(outline(graph)).graph
    shapes = {v.name: v.type.tensor_type.shape.dim for v in (*inferred.input, *inferred.value_info)}
    nodes = []
    for node in graph.graph.node:
        dims = shapes.get(node.input[0], ()) if node.output[0] in means else ()
        if len(dims) != 4 or 0 < math.prod(dim.dim_value for dim in dims[2:]) <= _SMALL_MAP:
            nodes.append(node)
            continue
        keep = next((each.i for each in node.attribute if each.name == "keepdims"), 1)
        rows = f"{node.output[0]}/rows"
        nodes.append(_mean(graph, node.input[0], 3, rows, keep))
        nodes.append(_mean(graph, rows, 2, node.output[0], keep))
    if len(nodes) == len(graph.graph.node):
        return graph
    for field, values in (("node", nodes), ("value_info", inferred.value_info)):
        graph.graph.ClearField(field)
        getattr(graph.graph, field).extend(values)
    return graph


def _averages_a_map(node: onnx.NodeProto, constants: Mapping[str, onnx.TensorProto]) -> bool:
    """Whether it averages over height and width, if its input has four axes."""
    if node.op_type != "ReduceMean":
        return node.op_type == "GlobalAveragePool"
    axes = [axis for each in node.attribute if each.name == "axes" for axis in each.ints]
    if len(node.input) > 1 and (given := constants.get(node.input[1])) and given.data_type:
        axes = onnx.numpy_helper.to_array(given).ravel().tolist()
    return sorted(axis % 4 for axis in axes) == [2, 3]


def _mean(graph: onnx.ModelProto, source: str, axis: int, result: str, keep: int) -> onnx.NodeProto:
    name = f"{result}/mean"
    if opset_of(graph) < _AXES_ARE_AN_INPUT_FROM:
        return onnx.helper.make_node(
            "ReduceMean", [source], [result], name, axes=[axis], keepdims=keep
        )
    axes = onnx.helper.make_tensor(f"{result}/axes", onnx.TensorProto.INT64, [1], [axis])
    graph.graph.initializer.append(axes)
    return onnx.helper.make_node("ReduceMean", [source, axes.name], [result], name, keepdims=keep)
