"""Normalisation inside the graph."""

from __future__ import annotations

import numpy as np
import onnx
import onnx_ir as ir

from graphport.graphs import GraphEditor
from graphport.plugin import Conversion, TensorSpec
from graphport_vision._image_model import Preprocess
from graphport_vision._names import INPUT, NORMALISED


def embed_preprocess(graph: onnx.ModelProto, conversion: Conversion) -> onnx.ModelProto:
    rule = Preprocess.model_validate(conversion.plan.description["preprocess"])
    batch, channels, height, width = conversion.plan.inputs[0].shape
    editor = GraphEditor(graph, "preprocess")

    def per_channel(values: tuple[float, float, float]) -> ir.Value:
        return editor.constant(np.array(values, np.float32).reshape(1, 3, 1, 1))

    def normalise(pixels: ir.Value) -> ir.Value:
        # The cast comes first: some runtimes can do nothing else with uint8.
        planes = editor.op("Transpose", editor.cast(pixels, "float32"), perm=[0, 3, 1, 2])
        if rule.color_order == "RGB":
            planes = editor.op("Gather", planes, [2, 1, 0], axis=1)
        return editor.op(
            "Div", editor.op("Sub", planes, per_channel(rule.mean)), per_channel(rule.std)
        )

    spec = TensorSpec(
        name=INPUT,
        dtype="uint8",
        shape=(batch, height, width, channels),
        meaning="BGR pixels, resized and padded as description.preprocess says",
    )
    editor.replace_input(INPUT, spec, normalise).name = NORMALISED
    return editor.finish()
