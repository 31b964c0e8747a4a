"""From the network's output to an image, inside the graph."""

from __future__ import annotations

import numpy as np
import onnx

from graphport.graphs import GraphEditor, output_specs
from graphport.plugin import Conversion, TensorSpec
from graphport_vision._super_resolution.description import LEVELS, PIXELS, UPSCALED, Upscaler


def attach_levels(graph: onnx.ModelProto, conversion: Conversion) -> onnx.ModelProto:
    rule = Upscaler.model_validate(conversion.plan.description).preprocess
    editor = GraphEditor(graph, "levels")
    std, mean = (np.array(each, np.float32).reshape(1, 3, 1, 1) for each in (rule.std, rule.mean))
    levels = editor.op("Add", editor.op("Mul", editor[UPSCALED], std), mean)
    if rule.color_order == "RGB":
        levels = editor.op("Gather", levels, [2, 1, 0], axis=1)
    spec = TensorSpec(
        name=LEVELS,
        dtype="float32",
        shape=output_specs(graph)[0].shape,
        meaning="the upscaled input: BGR from 0 to 255, not rounded",
    )
    editor.set_outputs([(editor.op("Clip", levels, 0.0, 255.0), spec)])
    return editor.finish()


def attach_pixels(graph: onnx.ModelProto, conversion: Conversion) -> onnx.ModelProto:
    editor = GraphEditor(graph, "pixels")
    # The cast comes last: some runtimes can do nothing else with uint8.
    rounded = editor.op("Transpose", editor.op("Round", editor[LEVELS]), perm=[0, 2, 3, 1])
    batch, channels, height, width = output_specs(graph)[0].shape
    spec = TensorSpec(
        name=PIXELS,
        dtype="uint8",
        shape=(batch, height, width, channels),
        meaning="the upscaled input as BGR pixels, padding included",
    )
    editor.set_outputs([(editor.cast(rounded, "uint8"), spec)])
    return editor.finish()
