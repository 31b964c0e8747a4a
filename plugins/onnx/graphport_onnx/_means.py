"""Averages over large maps, in a form that keeps their precision.

ONNX Runtime's GlobalAveragePool adds a map's cells one after another in float32. Over 80 x 80
cells that is off by 3e-5, which grew to 1e-4 at the outputs of a trained RTMDet. Its ReduceMean
adds in several lanes.
"""

from __future__ import annotations

import math

import onnx

from graphport.graphs import opset_of
from graphport.plugin import Conversion

_SMALL_MAP = 32 * 32
_AXES_ARE_AN_INPUT_FROM = 18


def exact_means(graph: onnx.ModelProto, conversion: Conversion) -> onnx.ModelProto:
    if not any(node.op_type == "GlobalAveragePool" for node in graph.graph.node):
        return graph
    changed: onnx.ModelProto = onnx.shape_inference.infer_shapes(graph)
    for field in ("input", "output"):  # inference renames their axes
        changed.graph.ClearField(field)
        getattr(changed.graph, field).extend(getattr(graph.graph, field))
    shapes = {
        v.name: v.type.tensor_type.shape.dim
        for v in (*changed.graph.input, *changed.graph.value_info)
    }
    count = 0
    for node in changed.graph.node:
        dims = shapes.get(node.input[0], ()) if node.op_type == "GlobalAveragePool" else ()
        if len(dims) != 4 or 0 < math.prod(dim.dim_value for dim in dims[2:]) <= _SMALL_MAP:
            continue
        count += 1
        node.op_type = "ReduceMean"
        if opset_of(graph) < _AXES_ARE_AN_INPUT_FROM:
            node.attribute.append(onnx.helper.make_attribute("axes", [2, 3]))
        else:
            node.input.append(f"exact-means/axes_{count}")
            axes = onnx.helper.make_tensor(node.input[1], onnx.TensorProto.INT64, [2], [2, 3])
            changed.graph.initializer.append(axes)
    return changed if count else graph
