"""Outputs that a network has for verification alone."""

from __future__ import annotations

import onnx

from graphport.graphs import GraphEditor, output_specs
from graphport.plugin import Conversion


def keep_first(graph: onnx.ModelProto, conversion: Conversion, count: int = 1) -> onnx.ModelProto:
    """The other outputs become inner tensors, of the same names."""
    editor = GraphEditor(onnx.shape_inference.infer_shapes(graph), "choices")
    specs = output_specs(graph)
    for spec in specs[count:]:
        value = editor[spec.name]
        # It stays only if the network reads it, which may read what it is a copy of instead: at
        # reduced precision a narrower one, and after simplification one of another shape.
        if not value.uses() and (node := value.producer()) and (source := node.inputs[0]):
            readers = [u for u in source.uses() if u.node is not node and u.node.op_type != "Shape"]
            again = editor.op("Cast", value, to=int(source.dtype or value.dtype or 0))
            if node.op_type == "Reshape":
                again = editor.op("Reshape", again, editor.op("Shape", source))
            for reader, place in readers:
                reader.replace_input_with(place, again)
    editor.set_outputs([(editor[spec.name], spec) for spec in specs[:count]])
    return editor.finish()
