"""From the file's graph to the raw network, with a dynamic batch and size."""

from __future__ import annotations

from collections.abc import Sequence

import onnx
import onnx_ir as ir
from onnx import version_converter

from graphport.graphs import GraphEditor, opset_of
from graphport.plugin import TensorSpec
from graphport_scrfd._files.structure import Structure, attributes, recognise

INPUT = "images"
_FIRST_TO_RESIZE_TO_A_SIZE = 11


def cut(original: onnx.ModelProto, structure: Structure, maps: Sequence[str]) -> onnx.ModelProto:
    """Each map comes straight from a convolution, which takes in the scale that followed it."""
    if opset_of(original) < _FIRST_TO_RESIZE_TO_A_SIZE:
        original = version_converter.convert_version(_plain(original), _FIRST_TO_RESIZE_TO_A_SIZE)
        structure = recognise(original)  # the converter gives new names
    editor = GraphEditor(_plain(original), "cut")
    _make_shapes_dynamic(editor, structure)
    branches = [branch for level in structure.levels for branch in level]
    outputs = []
    for name, branch in zip(maps, branches, strict=True):
        features = editor[branch.conv.input[0]]
        value = editor.op("Conv", features, *branch.scaled(), **attributes(branch.conv))
        shape = ("batch", branch.weight.dims[0], f"{name}_dim2", f"{name}_dim3")
        outputs.append((value, TensorSpec(name=name, dtype="float32", shape=shape)))
    editor.set_outputs(outputs)
    images = TensorSpec(name=INPUT, dtype="float32", shape=("batch", 3, "height", "width"))
    editor.replace_input(structure.input, images, lambda value: value)
    return editor.finish()


def _plain(original: onnx.ModelProto) -> onnx.ModelProto:
    """A copy that states nothing of its old shapes and outputs, and has no weights as inputs."""
    model = onnx.ModelProto()
    model.CopyFrom(original)
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in weights]
    model.graph.ClearField("input")
    model.graph.input.extend(inputs)
    model.graph.ClearField("value_info")
    model.ClearField("metadata_props")
    model.ir_version = max(model.ir_version, 4)
    return model


def _make_shapes_dynamic(editor: GraphEditor, structure: Structure) -> None:
    """Take the shapes from the maps themselves, where tracing may have left constants."""
    for step in structure.enlargements:
        unused = editor.constant([], "float32") if editor.opset < 13 else None
        enlarged = editor.op(
            "Resize",
            editor[step.small],
            unused,
            unused,
            editor.op("Shape", editor[step.like]),
            mode="nearest",
            coordinate_transformation_mode="asymmetric",
            nearest_mode="floor",
        )
        ir.convenience.replace_all_uses_with(editor[step.result], enlarged)
    for norm in structure.group_norms:
        source = editor[norm.source]
        grouped = editor.op("Reshape", source, [0, norm.groups, -1])
        weights = (editor[name] for name in norm.norm.input[1:])
        normed = editor.op("InstanceNormalization", grouped, *weights, **attributes(norm.norm))
        restored = editor.op("Reshape", normed, editor.op("Shape", source))
        ir.convenience.replace_all_uses_with(editor[norm.result], restored)
