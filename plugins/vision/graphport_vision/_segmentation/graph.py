"""Scores and the mask inside the graph."""

from __future__ import annotations

import numpy as np
import onnx

from graphport.graphs import GraphEditor, output_specs
from graphport.plugin import Conversion, TensorSpec
from graphport_vision._names import INPUT, LOGITS, MASK, NORMALISED, SCORES
from graphport_vision._segmentation.description import Segmenter


def attach_scores(graph: onnx.ModelProto, conversion: Conversion) -> onnx.ModelProto:
    model = Segmenter.model_validate(conversion.plan.description)
    editor = GraphEditor(graph, "scores")
    logits, images = editor[LOGITS], editor[NORMALISED if model.embed_preprocess else INPUT]
    shape = (*output_specs(graph)[0].shape[:2], *conversion.plan.inputs[0].shape[2:])
    lengths = [
        [length] if isinstance(length, int) else editor.length(images, axis)
        for axis, length in enumerate(shape)
    ]
    unused = np.zeros(0, np.float32) if editor.opset < 13 else None  # optional from 13
    scores = editor.op(
        "Resize",
        logits,
        unused,
        unused,
        editor.op("Concat", *lengths, axis=0) if conversion.plan.axes else list(shape),
        mode="linear",
        coordinate_transformation_mode="align_corners" if model.align_corners else "half_pixel",
    )
    meaning = "logits of the classes in labels.txt, for each pixel of the input"
    if model.threshold:
        meaning = "the logit of class 1, for each pixel of the input"
    spec = TensorSpec(name=SCORES, dtype="float32", shape=shape, meaning=meaning)
    editor.set_outputs([(scores, spec)])
    return editor.finish()


def attach_mask(graph: onnx.ModelProto, conversion: Conversion) -> onnx.ModelProto:
    cut = Segmenter.model_validate(conversion.plan.description).cut
    editor = GraphEditor(graph, "mask")
    if cut is None:
        labels = editor.op("ArgMax", editor[SCORES], axis=1, keepdims=0)
    else:
        labels = editor.op("Greater", editor.along("Squeeze", editor[SCORES], [1]), cut)
    batch, _, height, width = output_specs(graph)[0].shape
    spec = TensorSpec(
        name=MASK,
        dtype="int32",
        shape=(batch, height, width),
        meaning="a class of labels.txt for each pixel of the input, padding included",
    )
    editor.set_outputs([(editor.cast(labels, "int32"), spec)])
    return editor.finish()
