"""From a graph that rounds to BF16 around its layers to one whose layers have that type."""

from __future__ import annotations

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

_BF16, _FLOAT = ir.DataType.BFLOAT16, ir.DataType.FLOAT


def with_bf16_layers(graph: onnx.ModelProto) -> onnx.ModelProto:
    """A node that reads BF16 values alone, and whose results are rounded, takes that type.

    The result is for OpenVINO only: ONNX allows BF16 in few operators before opset 22.
    """
    model = ir.from_proto(onnx.shape_inference.infer_shapes(graph))
    for node in [node for node in model.graph if _between_casts(node)]:
        for place, value in enumerate(_data(node)):
            if narrow := _widened_from(value):
                node.replace_input_with(place, narrow)
        for result in node.outputs:
            result.dtype = _BF16
    for node in model.graph:
        if _rounds(node) and (source := node.inputs[0]) and source.dtype == _BF16:
            for reader, place in tuple(node.outputs[0].uses()):
                reader.replace_input_with(place, source)
    RemoveUnusedNodesPass()(model)
    return ir.to_proto(model)


def _data(node: ir.Node) -> list[ir.Value | None]:
    return list(node.inputs[:1] if node.op_type == "Resize" else node.inputs)


def _rounds(node: ir.Node) -> bool:
    return node.op_type == "Cast" and node.attributes["to"].value == _BF16


def _widened_from(value: ir.Value | None) -> ir.Value | None:
    cast = value.producer() if value else None
    source = cast.inputs[0] if cast and cast.op_type == "Cast" else None
    widened = value and source and (source.dtype, value.dtype) == (_BF16, _FLOAT)
    return source if widened else None


def _between_casts(node: ir.Node) -> bool:
    floats = [value for value in _data(node) if value and value.dtype in (_FLOAT, None)]
    readers = [reader for result in node.outputs for reader in result.consumers()]
    return (
        node.op_type != "Cast"
        and bool(floats and readers)
        and all(map(_widened_from, floats))
        and all(map(_rounds, readers))
        and not any(result.is_graph_output() for result in node.outputs)
    )
