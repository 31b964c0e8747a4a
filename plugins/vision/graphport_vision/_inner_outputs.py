"""Outputs that a network has for verification alone."""

from __future__ import annotations

import onnx

from graphport.graphs import GraphEditor, output_specs
from graphport.plugin import Conversion

_COPIES = ("Cast", "Identity", "Reshape")


def keep_first(graph: onnx.ModelProto, conversion: Conversion, count: int = 1) -> onnx.ModelProto:
    """The other outputs become inner tensors, of the same names."""
    editor = GraphEditor(onnx.shape_inference.infer_shapes(graph), "choices")
    specs = output_specs(graph)
    for spec in specs[count:]:
        _have_read(editor, spec.name)
    editor.set_outputs([(editor[spec.name], spec) for spec in specs[:count]])
    return editor.finish()


def _have_read(editor: GraphEditor, name: str) -> None:
    """A tensor stays only if the network reads it, which may read what it is a copy of instead:
    at reduced precision a narrower one, after simplification one of another shape, or both.
    """
    copy = value = editor[name]
    if value.uses():
        return
    reshaped = False
    while (node := copy.producer()) and node.op_type in _COPIES and (source := node.inputs[0]):
        reshaped |= node.op_type == "Reshape"
        if readers := [
            u for u in source.uses() if u.node is not node and u.node.op_type != "Shape"
        ]:
            again = editor.op("Cast", value, to=int(source.dtype or value.dtype or 0))
            if reshaped:
                again = editor.op("Reshape", again, editor.op("Shape", source))
            for reader, place in readers:
                reader.replace_input_with(place, again)
            return
        copy = source
