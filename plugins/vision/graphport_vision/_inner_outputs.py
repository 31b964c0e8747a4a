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
        # At reduced precision an output is a widened copy. It stays only if the network reads it.
        if not value.uses() and (node := value.producer()) and (source := node.inputs[0]):
            readers = [use for use in source.uses() if use.node is not node]
            again = editor.op("Cast", value, to=int(source.dtype or value.dtype or 0))
            for reader, place in readers:
                reader.replace_input_with(place, again)
    editor.set_outputs([(editor[spec.name], spec) for spec in specs[:count]])
    return editor.finish()
