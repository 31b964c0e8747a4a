"""Normalisation inside the graph."""

from __future__ import annotations

import numpy as np
import onnx
import onnx_ir as ir

from graphport.graphs import GraphEditor
from graphport.plugin import Conversion, TensorSpec
from graphport_vision._description import Preprocess
from graphport_vision._graph_ops import constant_of
from graphport_vision._names import INPUT, NORMALISED


def embed_preprocess(graph: onnx.ModelProto, conversion: Conversion) -> onnx.ModelProto:
    rule = Preprocess.model_validate(conversion.plan.description["preprocess"])
    batch, channels, height, width = conversion.plan.inputs[0].shape
    editor, form = GraphEditor(graph, "preprocess"), conversion.plan.description["pixel_format"]

    swapped = rule.color_order == "RGB"
    folded = swapped and _reverse_first_filters(editor[INPUT])

    def per_channel(values: tuple[float, float, float]) -> ir.Value:
        if len(set(values)) == 1:  # runtimes can then keep the pixels' layout
            return editor.constant(values[0], "float32")
        as_given = values[::-1] if swapped else values
        return editor.constant(np.array(as_given, np.float32).reshape(1, 3, 1, 1))

    def normalise(pixels: ir.Value) -> ir.Value:
        planes = pixels
        if form == "bytes":  # the cast comes first: some runtimes can do nothing else with uint8
            planes = editor.op("Transpose", editor.cast(pixels, "float32"), perm=[0, 3, 1, 2])
        elif form == "planar-rgb":
            planes = editor.op("Gather", pixels, [2, 1, 0], axis=1)
        centred = editor.op("Sub", planes, per_channel(rule.mean))
        planes = editor.op("Div", centred, per_channel(rule.std))
        planes.name = NORMALISED
        return editor.op("Gather", planes, [2, 1, 0], axis=1) if swapped and not folded else planes

    planar, colours = form != "bytes", "RGB" if form == "planar-rgb" else "BGR"
    spec = TensorSpec(
        name=INPUT,
        dtype="float32" if planar else "uint8",
        shape=(batch, channels, height, width) if planar else (batch, height, width, channels),
        meaning=f"{colours} pixels{' from 0 to 255' * planar}, "
        "resized and padded as description.preprocess says",
    )
    editor.replace_input(INPUT, spec, normalise)
    return editor.finish()


def _reverse_first_filters(images: ir.Value) -> bool:
    """Make the network take the other colour order, if only plain convolutions read its input."""
    filters, pending = [], [images]
    while pending:
        value = pending.pop()
        if value.is_graph_output():
            return False
        for node, place in value.uses():
            if place == 0 and node.op_type == "Conv" and node.attributes.get_int("group", 1) == 1:
                filters.append(_stored(node.inputs[1]))
            elif _treats_channels_alike(node):
                pending.append(node.outputs[0])
            elif node.op_type != "Shape":
                return False
    if None in filters:
        return False
    for stored in filter(None, filters):
        assert stored.const_value is not None
        stored.const_value = ir.tensor(stored.const_value.numpy()[:, ::-1].copy(), name=stored.name)
    return True


def _treats_channels_alike(node: ir.Node) -> bool:
    if node.op_type not in ("QuantizeLinear", "DequantizeLinear"):
        return node.op_type in ("Cast", "Identity")
    scale = constant_of(node.inputs[1])
    return scale is not None and (scale.size == 1 or node.attributes.get_int("axis", 1) == 0)


def _stored(weights: ir.Value | None) -> ir.Value | None:
    """The initializer behind a convolution's weights, if nothing else reads it."""
    if weights is None or len(weights.uses()) != 1:
        return None
    if (node := weights.producer()) is None:
        return weights if weights.is_initializer() else None
    return _stored(node.inputs[0]) if _treats_channels_alike(node) else None
