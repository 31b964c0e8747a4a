"""Averages over large maps, in a form that keeps their precision.

ONNX Runtime's GlobalAveragePool adds a map's cells one after another in float32. Over 80 x 80
cells that is off by 3e-5, which grew to 1e-4 at the outputs of a trained RTMDet. A mean of the
rows' means keeps each sum short.
"""

from __future__ import annotations

import math

import onnx

from graphport.graphs import opset_of, outline
from graphport.plugin import Conversion

_SMALL_MAP = 8 * 8
_AXES_ARE_AN_INPUT_FROM = 18


def exact_means(graph: onnx.ModelProto, conversion: Conversion) -> onnx.ModelProto:
    if not any(node.op_type == "GlobalAveragePool" for node in graph.graph.node):
        return graph
    inferred = onnx.shape_inference.infer_shapes(outline(graph)).graph
    shapes = {v.name: v.type.tensor_type.shape.dim for v in (*inferred.input, *inferred.value_info)}
    nodes = []
    for node in graph.graph.node:
        dims = shapes.get(node.input[0], ()) if node.op_type == "GlobalAveragePool" else ()
        if len(dims) != 4 or 0 < math.prod(dim.dim_value for dim in dims[2:]) <= _SMALL_MAP:
            nodes.append(node)
            continue
        rows = f"{node.output[0]}/rows"
        nodes += [_mean(graph, node.input[0], 3, rows), _mean(graph, rows, 2, node.output[0])]
    if len(nodes) == len(graph.graph.node):
        return graph
    for field, values in (("node", nodes), ("value_info", inferred.value_info)):
        graph.graph.ClearField(field)
        getattr(graph.graph, field).extend(values)
    return graph


def _mean(graph: onnx.ModelProto, source: str, axis: int, result: str) -> onnx.NodeProto:
    name = f"{result}/mean"
    if opset_of(graph) < _AXES_ARE_AN_INPUT_FROM:
        return onnx.helper.make_node("ReduceMean", [source], [result], name, axes=[axis])
    axes = onnx.helper.make_tensor(f"{result}/axes", onnx.TensorProto.INT64, [1], [axis])
    graph.graph.initializer.append(axes)
    return onnx.helper.make_node("ReduceMean", [source, axes.name], [result], name)
