"""Decoding as standard ONNX operators."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx

from graphport.graphs import GraphEditor, output_specs
from graphport.plugin import Conversion, TensorSpec
from graphport_vision._detection.decode import decode, decoded_shapes
from graphport_vision._detection.description import Detector
from graphport_vision._graph_ops import GraphOps, Symbol
from graphport_vision._names import INPUT, NORMALISED

_MEANINGS = {
    "boxes": "x1, y1, x2, y2 in the input's pixels",
    "scores": "for each class of labels.txt, from 0 to 1",
    "keypoints": "x, y in the input's pixels",
    "factors": "objectness or centredness, by which the scores have been multiplied",
}


def attach_decoding(graph: onnx.ModelProto, conversion: Conversion) -> onnx.ModelProto:
    detector = Detector.model_validate(conversion.plan.description)
    decoding = detector.decoding
    editor = GraphEditor(graph, "decode")
    ops = GraphOps(editor)
    maps = {name: Symbol(editor, editor[name]) for name in decoding.maps}
    batch, _, height, width = conversion.plan.inputs[0].shape

    corner: Any = None
    if isinstance(height, int) and isinstance(width, int):
        corner = np.array([width, height] * 2, np.float32)
    elif decoding.clip_margin is not None:
        shape = editor.op("Shape", editor[NORMALISED if detector.embed_preprocess else INPUT])
        corner = Symbol(editor, editor.cast(editor.op("Gather", shape, [3, 2, 3, 2]), "float32"))
    decoded = decode(ops, maps, decoding, corner)

    shapes = {spec.name: spec.shape for spec in output_specs(graph)}
    counts = [(len(level.priors), *shapes[level.scores][2:]) for level in decoding.levels]
    fixed = all(isinstance(length, int) for lengths in counts for length in lengths)
    rows = (
        batch,
        sum(math.prod(map(int, lengths)) for lengths in counts) if fixed else "candidates",
    )
    editor.set_outputs(
        [
            (
                decoded[name].value,
                TensorSpec(name=name, dtype="float32", shape=rows + tail, meaning=_MEANINGS[name]),
            )
            for name, tail in decoded_shapes(decoding).items()
        ]
    )
    return editor.finish()
