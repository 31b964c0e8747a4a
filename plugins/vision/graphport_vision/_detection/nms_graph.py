"""Batched NMS in the graph: what both of its forms share, and the standard one."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
import onnx
import onnx_ir as ir

from graphport.graphs import GraphEditor, output_specs
from graphport.plugin import Conversion, TensorSpec
from graphport_onnx import Admission, Selection
from graphport_vision._detection.boxes import canonical
from graphport_vision._detection.decode import DROPPED, NOT_DROPPED, pre_nms_filter
from graphport_vision._detection.description import Detector, Rows
from graphport_vision._detection.nms import strict_threshold
from graphport_vision._detection.plain_nms import (
    image_numbers,
    plain_nms,
    ranking,
    stack_columns,
    voted_boxes,
)
from graphport_vision._graph_ops import GraphOps, Symbol
from graphport_vision._names import (
    CLASS_LIMIT,
    DECODED,
    KEPT,
    KEPT_MASKS,
    KEPT_PREFIX,
    PROTOTYPES,
    SCORE_THRESHOLD,
    SURVIVING,
)

_KEPT_MEANINGS = {
    "keypoints": "x, y in the input's pixels, for each line of labels.txt",
    "keypoint_scores": "the chance that each keypoint is visible",
}


def attach_nms(graph: onnx.ModelProto, conversion: Conversion) -> onnx.ModelProto:
    detector = Detector.within(conversion.plan.description)
    selection = detector.selection
    specs = {spec.name: spec for spec in output_specs(graph)}
    editor = GraphEditor(graph, "nms")
    decoded = {name: editor[name] for name in specs}
    own = detector.decoding.rows or Rows()
    for name in decoded.keys() - {*own.after_nms, *own.carried}:
        decoded[name].name = DECODED + name

    max_top_k = conversion.capabilities.max_top_k
    ops = GraphOps(editor, always_sort=bool(max_top_k))  # such a TopK has no unsorted form either
    symbols = {name: Symbol(editor, value) for name, value in decoded.items()}
    admitted = symbols["scores"]
    if selection.first:
        prefix, threshold = SURVIVING, editor[SCORE_THRESHOLD]
    else:
        prefix, threshold = "", editor.constant(strict_threshold(selection), name=SCORE_THRESHOLD)
    if rules := _rules(selection, max_top_k):
        grids = [
            ops.grid(Symbol(editor, editor[prefix + level.scores]))
            for level in detector.decoding.levels
        ]
        admitted = pre_nms_filter(
            ops, symbols, detector.decoding, grids, rules, Symbol(editor, threshold)
        )
        threshold = editor.constant([NOT_DROPPED])
    voters = ops.where(admitted.op("Greater", threshold), admitted, 0)

    limit = editor.constant([selection.max_detections], name=CLASS_LIMIT)
    cap = selection.max_candidates
    if cap and all(isinstance(length, int) for length in specs["scores"].shape[1:]):
        cap = min(cap, math.prod(map(int, specs["scores"].shape[1:])))
    filled = min(selection.max_detections, cap or selection.max_detections)
    if detector.decoding.has_builtin_nms:
        picks, scores = _kept(editor, decoded, threshold, limit, filled)
    elif selection.iou_threshold == 1 and not (selection.soft or selection.max_per_class):
        # Nothing is suppressed, so the best are all that it takes.
        picks, scores = plain_nms(symbols["boxes"], admitted, threshold, limit, filled, selection)
    elif selection.form == "plain":
        assert cap, "the plan gives this form a limit"
        rotated = bool(detector.decoding.rotation)
        picks, scores = plain_nms(
            symbols["boxes"], admitted, threshold, limit, cap, selection, rotated=rotated
        )
    elif selection.across_classes:
        assert cap, "the plan gives this rule a limit"
        best = ranking(admitted, threshold, cap)
        column = editor.along("Unsqueeze", best.scores.value, [2])
        boxes = best.boxes(symbols["boxes"]).value
        survivors = _suppress(editor, boxes, column, threshold, limit, selection)
        places, scores = _best_of_each_image(editor, survivors, column, filled)
        picks = best.picks(editor.op("Gather", places, 2, axis=2))
    else:
        if selection.max_per_class:
            fewer = editor.op("Less", limit, [selection.max_per_class])
            limit = editor.op("Where", fewer, limit, [selection.max_per_class])
        if cap:
            cut = ops.kth_largest(admitted, cap, DROPPED)
            admitted = ops.where(admitted < cut, DROPPED, admitted)
        survivors = _suppress(editor, decoded["boxes"], admitted.value, threshold, limit, selection)
        picks, scores = _best_of_each_image(editor, survivors, decoded["scores"], filled)
    if spare := selection.max_detections - filled:
        scores = editor.op("Pad", scores, [0, 0, 0, spare], -1.0)
        repeated = np.minimum(np.arange(selection.max_detections, dtype=np.int64), filled - 1)
        picks = editor.op("Gather", picks, repeated, axis=1)
    found = editor.op("Greater", scores, -0.5)
    rows = (specs["boxes"].shape[0], selection.max_detections)

    def blanked(value: ir.Value, extra_axes: int) -> ir.Value:
        mask = editor.op("Reshape", found, [0, 0] + [1] * extra_axes) if extra_axes else found
        return editor.op("Where", mask, value, 0.0)

    def gathered(name: str) -> tuple[ir.Value, TensorSpec]:
        tail = specs[name].shape[2:]
        taken = editor.op("GatherND", decoded[name], editor.op("Gather", picks, [0, 2], axis=2))
        if name == "boxes" and selection.voting:
            classes, own = editor.op("Gather", picks, 1, axis=2), Symbol(editor, taken)
            taken = voted_boxes(own, classes, symbols["boxes"], voters, selection).value
        if name == "boxes" and detector.decoding.rotation:
            taken = canonical(ops, Symbol(editor, taken), detector.decoding.rotation).value
        return blanked(taken, len(tail)), specs[name].model_copy(update={"shape": rows + tail})

    def kept(name: str) -> tuple[ir.Value, TensorSpec]:
        tail = specs[KEPT_PREFIX + name].shape[2:]
        first = editor.slice(decoded[KEPT_PREFIX + name], 1, 0, selection.max_detections)
        return blanked(first, len(tail)), spec(name, "float32", _KEPT_MEANINGS[name], rows + tail)

    def spec(
        name: str, dtype: str, meaning: str, shape: tuple[int | str, ...] = rows
    ) -> TensorSpec:
        return TensorSpec(name=name, dtype=dtype, shape=shape, meaning=meaning)

    passed_on = (PROTOTYPES, KEPT_MASKS, *own.carried)
    # In floats, which every runtime can add up.
    count = editor.along("ReduceSum", editor.cast(found, "float32"), [1], keepdims=1)
    labels = editor.cast(editor.op("Gather", picks, 1, axis=2), "int32")
    labels = editor.op("Where", found, labels, editor.constant(-1, "int32"))
    editor.set_outputs(
        [
            (
                editor.cast(count, "int32"),
                spec(
                    "num_dets",
                    "int32",
                    "how many rows are detections; the rest are 0",
                    (rows[0], 1),
                ),
            ),
            gathered("boxes"),
            (blanked(scores, 0), spec("scores", "float32", "from 0 to 1, best first")),
            (labels, spec("labels", "int32", "line of labels.txt, from 0; -1 in spare rows")),
            *(gathered(name) for name in detector.decoding.extras),
            *(kept(name) for name in own.kept if name in _KEPT_MEANINGS),
            *((decoded[name], specs[name]) for name in specs if name in passed_on),
        ]
    )
    return editor.finish()


def _rules(selection: Selection, max_top_k: int | None) -> Admission | None:
    """The model's rules, less a limit that is out of reach: ``max_candidates`` lies under it."""
    rules = selection.admission
    if rules and max_top_k and (rules.limit or 0) > max_top_k:
        return rules.model_copy(update={"limit": None})
    return rules


def _kept(
    editor: GraphEditor,
    decoded: Mapping[str, ir.Value],
    threshold: ir.Value,
    limit: ir.Value,
    count: int,
) -> tuple[ir.Value, ir.Value]:
    """What the network's own NMS has kept, as (image, class, row) [B, K, 3], and their scores."""
    kept = editor.cast(editor.slice(decoded[KEPT], 1, 0, count), "int64")
    real = editor.op("Greater", kept, -1)
    rows = editor.op("Where", real, kept, 0)
    images = image_numbers(editor, rows)
    scores = editor.op("GatherND", decoded["scores"], stack_columns(editor, images, rows))
    labels = editor.op("ArgMax", scores, axis=2, keepdims=0)
    best = editor.along("ReduceMax", scores, [2], keepdims=0)
    allowed = editor.op("Less", np.arange(count, dtype=np.int64)[None], limit)
    passing = editor.op(
        "And", editor.op("And", real, allowed), editor.op("Greater", best, threshold)
    )
    return stack_columns(editor, images, labels, rows), editor.op("Where", passing, best, -1.0)


def _suppress(
    editor: GraphEditor,
    boxes: ir.Value,
    scores: ir.Value,
    threshold: ir.Value,
    limit: ir.Value,
    selection: Selection,
) -> ir.Value:
    """The (image, class, row) of each box that NMS keeps, for the whole batch: [M, 3]."""
    low, high = editor.slice(boxes, 2, 0, 2), editor.slice(boxes, 2, 2, 4)
    if selection.extent_offset:
        high = editor.op("Add", high, float(selection.extent_offset))
    # The operator would turn a box with crossed corners around; it should overlap nothing.
    measured = editor.op("Concat", low, editor.op("Max", high, low), axis=2)
    return editor.op(
        "NonMaxSuppression",
        measured,
        editor.op("Transpose", scores, perm=[0, 2, 1]),
        limit,
        [selection.iou_threshold],
        threshold,
    )


def _best_of_each_image(
    editor: GraphEditor, survivors: ir.Value, scores: ir.Value, limit: int
) -> tuple[ir.Value, ir.Value]:
    """Each image's best survivors [B, K, 3] and their scores [B, K]; -1 where there is none."""
    # K spare rows that belong to no image. With them no tensor is ever empty or shorter than K.
    spare = editor.op("Expand", 0, [limit, 3])
    candidates = editor.op("Concat", survivors, spare, axis=0)
    owners = editor.op("Gather", survivors, 0, axis=1)
    owners = editor.op("Concat", owners, editor.op("Expand", -1, [limit]), axis=0)

    images = editor.op("Range", 0, editor.op("Gather", editor.op("Shape", scores), 0), 1)
    owned = editor.op("Equal", editor.op("Reshape", images, [-1, 1]), owners)
    candidate_scores = editor.op(
        "GatherND", scores, editor.op("Gather", candidates, [0, 2, 1], axis=1)
    )
    best, places = editor.multi_op(
        "TopK", 2, editor.op("Where", owned, candidate_scores, -1.0), [limit], axis=1
    )
    return editor.op("Gather", candidates, places, axis=0), best
