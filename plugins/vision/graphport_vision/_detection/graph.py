"""Decoding as standard ONNX operators."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

from graphport.graphs import GraphEditor, output_specs
from graphport.plugin import Conversion, TensorSpec
from graphport_vision._detection.decode import decode, decoded_shapes
from graphport_vision._detection.description import Detector
from graphport_vision._detection.select import strict_threshold
from graphport_vision._detection.survivors import Survivors
from graphport_vision._graph_ops import GraphOps, Symbol
from graphport_vision._names import (
    INPUT,
    MASK_COEFFICIENTS,
    NORMALISED,
    PROTOTYPES,
    ROW_SCORES,
    SCORE_THRESHOLD,
    SURVIVING,
)

_MEANINGS = {
    "boxes": "x1, y1, x2, y2 in the input's pixels",
    "scores": "for each class of labels.txt, from 0 to 1",
    "keypoints": "x, y in the input's pixels",
    "factors": "objectness or centredness, by which the scores have been multiplied",
    MASK_COEFFICIENTS: "the sigmoid of these times the prototypes is a mask",
}
_ROTATED = "centre x, centre y, width, height in the input's pixels, and radians clockwise"


def attach_decoding(graph: onnx.ModelProto, conversion: Conversion) -> onnx.ModelProto:
    detector = Detector.within(conversion.plan.description)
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
    cells = _keep_survivors(editor, maps, detector) if detector.selection.first else ()
    decoded = decode(ops, maps, decoding, corner, cells)

    specs = {spec.name: spec for spec in output_specs(graph)}
    rows = (batch, _candidate_count(detector, specs))
    if decoding.rows:  # verification reads the network's tensors under their own names
        decoded = {name: each.op("Identity") for name, each in decoded.items()}
    outputs = [
        (
            decoded[name].value,
            TensorSpec(name=name, dtype="float32", shape=rows + tail, meaning=_MEANINGS[name]),
        )
        for name, tail in decoded_shapes(decoding).items()
    ]
    if decoding.rotation:
        outputs[0] = outputs[0][0], outputs[0][1].model_copy(update={"meaning": _ROTATED})
    passed_on: tuple[str, ...] = (PROTOTYPES,) if decoding.masks else ()
    if decoding.rows:
        passed_on = (*decoding.rows.after_nms, *decoding.rows.carried)
    outputs += [(editor[name], specs[name]) for name in passed_on]
    editor.set_outputs(outputs)
    return editor.finish()


def _candidate_count(detector: Detector, maps: Mapping[str, TensorSpec]) -> int | str:
    decoding = detector.decoding
    counts = [(len(level.priors), *maps[level.scores].shape[2:]) for level in decoding.levels]
    counts = counts or [maps[ROW_SCORES].shape[1:2]]
    fixed = all(isinstance(length, int) for lengths in counts for length in lengths)
    if not fixed or detector.selection.first:
        return "candidates"
    return sum(math.prod(map(int, lengths)) for lengths in counts)


def _keep_survivors(editor: GraphEditor, maps: dict[str, Symbol], detector: Detector) -> list[Any]:
    """Narrow the maps to the cells that can pass, and give each level's (x, y) of those."""
    ops, cells = GraphOps(editor), []
    threshold = editor.constant(strict_threshold(detector.selection), name=SCORE_THRESHOLD)
    for level in detector.decoding.levels:
        survivors = Survivors(editor, detector.decoding, level, threshold)
        every = ops.cells(ops.grid(maps[level.scores]))
        table = every.value if isinstance(every, Symbol) else every
        cells.append(Symbol(editor, editor.op("Gather", table, survivors.cells, axis=0)))
        scores = survivors.gathered(maps[level.scores].value)
        scores.name = SURVIVING + level.scores
        maps[level.scores] = Symbol(editor, scores)
        for name in (level.boxes, level.factors, level.keypoints, level.mask_coefficients):
            if name:
                maps[name] = Symbol(editor, survivors.computed(maps[name].value))
    return cells
