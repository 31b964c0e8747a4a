"""Comparing two lists of detections, with room for ties and for nothing else.

Rounding can tip a score over a threshold or a limit, an overlap over the NMS limit, or the order
of two equal scores. A detection that only one side has is excused if one of those explains it, or
if it follows from one that was excused. It must also be among the model's candidates before NMS:
a box that merely moved has the score and the overlap of a tie, but was never a candidate.

A source knows nothing of ``max_candidates``. Greedy NMS never looks down the list, so that limit
leaves all above its cut as it is, and only what lies at the cut or under it is excused.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from graphport.plugin import Tensors
from graphport_onnx import Selection
from graphport_vision._description import Array
from graphport_vision._detection.boxes import box_iou, is_rotated, nms_overlap, outline
from graphport_vision._detection.nms import cut_among

SCORE_TOLERANCE = 1e-3
# Corners and keypoints may differ by this many input pixels, plus this share of the box's size.
_PIXEL_TOLERANCE, _SIZE_SHARE = 0.05, 1e-3
_TIED_SCORES, _TIED_IOUS = 1e-4, 1e-3


@dataclass(frozen=True)
class Candidates:
    """What the model's NMS could choose from."""

    #: As NMS saw them: in the input's pixels, and not clipped to the image.
    nms_boxes: Array
    #: As they would be reported: boxes, scores for each class, and any keypoints.
    finished: Tensors
    #: Which pairs of box and class reach NMS, with every limit eased by the given amount.
    admitted: Callable[[float], Array]
    #: With box voting: those rows' boxes for that class, as they would be reported.
    voted: Callable[[Array, int], Array] | None = None


def error_ratios(boxes: Array, scores: Array, other_boxes: Array, other_scores: Array) -> Array:
    """Row by row, with boxes in the input's pixels. Up to 1, two detections count as equal."""
    if is_rotated(boxes):
        boxes, other_boxes = outline(boxes), outline(other_boxes)
    sizes = np.abs(boxes[:, 2:4] - boxes[:, :2]).max(1)
    moved = np.abs(boxes - other_boxes).max(1) / (_PIXEL_TOLERANCE + _SIZE_SHARE * sizes)
    gaps = np.maximum(moved, np.abs(scores - other_scores) / SCORE_TOLERANCE)
    return np.asarray(np.nan_to_num(gaps, nan=np.inf))


def _coordinates(found: Tensors, scale: Array) -> Array:
    """A row of corners and keypoints for each box, at the input's scale."""
    if is_rotated(found["boxes"]):
        return np.asarray(outline(found["boxes"]) * scale.mean())
    parts = [
        found["boxes"].reshape(-1, 2, 2),
        *([found["keypoints"]] if "keypoints" in found else []),
    ]
    points = np.concatenate(parts, axis=1) * scale
    return np.asarray(points.reshape(len(points), 2 * points.shape[1]))


def score_tolerance(leeway: float) -> float:
    """How far two scores may differ. The usual limit has room for four times that of the logits."""
    return SCORE_TOLERANCE * max(leeway / 4, 1)


class _Side:
    def __init__(self, who: str, found: Tensors, scale: Array, leeway: float) -> None:
        self.leeway = leeway
        self.scale = scale
        self.score_tolerance = score_tolerance(leeway)
        self.who = who
        self.reported = found["boxes"]
        self.coordinates = _coordinates(found, scale)
        self.scores = found["scores"]
        self.labels = found["labels"]
        self.paired = np.zeros(len(self.scores), bool)
        #: It may rightly be on this side alone, and so may what it suppressed on the other.
        self.uncertain = self.paired.copy()
        #: The boxes that NMS may have seen for each detection. Clipping can make several alike.
        boxes = self.reported if is_rotated(self.reported) else self.coordinates[:, :4]
        self.nms_boxes = [row[None] for row in boxes]

    def equal_rows(self, index: int, coordinates: Array, scores: Array) -> Array:
        """The rows that equal this side's detection, the nearest first."""
        rows = np.flatnonzero(np.abs(scores - self.scores[index]) <= self.score_tolerance)
        gaps = np.abs(coordinates[rows] - self.coordinates[index]).max(axis=1)
        size = np.abs(self.coordinates[index, 2:4] - self.coordinates[index, :2]).max()
        order = np.argsort(gaps)
        return np.asarray(
            rows[order][gaps[order] <= _PIXEL_TOLERANCE * self.leeway + _SIZE_SHARE * size]
        )

    def trace_back(
        self, candidates: Candidates, coordinates: Array, marginal: Array, tie: float, soft: bool
    ) -> None:
        scores = candidates.finished["scores"]
        for index, label in enumerate(self.labels):
            rows = np.array([], int)
            if 0 <= label < scores.shape[1]:
                # Soft NMS may have lowered a score, and never raises one.
                own = scores[:, label].clip(max=self.scores[index]) if soft else scores[:, label]
                if candidates.voted:
                    near = np.flatnonzero(np.abs(own - self.scores[index]) <= self.score_tolerance)
                    moved = {"boxes": candidates.voted(near, label)}
                    coordinates[near] = _coordinates(moved, self.scale)
                rows = self.equal_rows(index, coordinates, own)
                tied = rows[np.abs(own[rows] - self.scores[index]) <= tie]
                rows = tied if tied.size else rows[:1]
                self.uncertain[index] = rows.size > 1 or marginal[rows, label].any()
            self.nms_boxes[index] = candidates.nms_boxes[rows]


def compare_detections(
    expected: Tensors,
    actual: Tensors,
    candidates: Candidates | None,
    selection: Selection,
    scale: Array,
    leeway: float = 1,
) -> tuple[int, str | None]:
    """How many detections agree, and the first fault. ``leeway`` widens the limits and the ties."""
    if np.any(np.diff(actual["scores"]) > 0):
        return 0, "the detections are not sorted by score"
    source = _Side("the source", expected, scale, leeway)
    model = _Side("the model", actual, scale, leeway)
    for index, label in enumerate(source.labels):
        free_scores = np.where(~model.paired & (model.labels == label), model.scores, np.inf)
        for row in source.equal_rows(index, model.coordinates, free_scores)[:1]:
            source.paired[index] = model.paired[row] = True
    agreeing = int(source.paired.sum())
    unmatched = [
        (a, b, int(i))
        for a, b in ((source, model), (model, source))
        for i in np.flatnonzero(~a.paired)
    ]
    if not unmatched:
        return agreeing, None

    tie = _TIED_SCORES * leeway * float(source.scores.max(initial=0)) + 1e-6
    limits = expected
    if candidates and "cut" not in expected:  # as when the model is compared with itself
        limits = cut_among(candidates.finished["scores"][candidates.admitted(0)], selection)
    cut = float(limits.get("cut", -np.inf))
    if candidates:
        marginal = candidates.admitted(tie) != candidates.admitted(-tie)
        coordinates = _coordinates(candidates.finished, scale)
        for side in (source, model):
            side.trace_back(candidates, coordinates, marginal, tie, bool(selection.soft))
    for side, other, index in sorted(unmatched, key=lambda entry: -entry[0].scores[entry[2]]):
        score = side.scores[index]
        # Under the cut, soft NMS lowers scores by boxes that only the source has.
        cut_off = score <= cut + tie and (side is source or score >= cut - tie or selection.soft)
        tied = len(side.nms_boxes[index]) and (
            cut_off
            or _is_tie(side, other, index, selection, tie)
            or (
                selection.fast
                and candidates
                and _is_fast_tie(side, index, candidates, selection, tie)
            )
        )
        if not tied:
            box = ", ".join(f"{value:.1f}" for value in side.reported[index])
            return agreeing, (
                f"{side.who} finds class {side.labels[index]} at [{box}] with score "
                f"{side.scores[index]:.4f}, and {other.who} has no detection equal to it"
            )
        side.uncertain[index] = True
    return agreeing, None


def _is_tie(side: _Side, other: _Side, index: int, selection: Selection, tie: float) -> bool:
    score = side.scores[index]
    if side.uncertain[index] or abs(score - selection.score_threshold) <= tie:
        return True
    if len(other.scores) >= selection.max_detections and score <= other.scores[-1] + tie:
        return True
    soft, alike = selection.soft, other.scores[other.labels == side.labels[index]]
    if len(alike) == selection.max_per_class and score <= alike[-1] + tie:
        return True
    if soft and abs(score - soft.least_score) <= tie:
        return True
    harmless = 0 if soft and soft.method == "gaussian" else selection.iou_threshold
    # Otherwise a box on the other side must have suppressed it, where this side's did not.
    rivals = (other.labels == side.labels[index]) | selection.across_classes
    for rival in np.flatnonzero(rivals & (other.scores >= score - tie)):
        box, theirs = side.nms_boxes[index][0], other.nms_boxes[rival]
        if not box_iou(box, theirs, selection.extent_offset + _PIXEL_TOLERANCE).any():
            continue  # an IoU of 0 is no tie with a threshold of 0
        iou = nms_overlap(box, theirs, selection)
        excess = iou.max(initial=-1) - harmless
        went_first = not other.paired[rival] and other.scores[rival] <= score + tie
        unsure = other.uncertain[rival] and (
            not other.paired[rival] or len(other.nms_boxes[rival]) > 1
        )
        if abs(excess) <= _TIED_IOUS * side.leeway or (excess > 0 and (went_first or unsure)):
            return True
    return False


def _is_fast_tie(
    side: _Side, index: int, candidates: Candidates, selection: Selection, tie: float
) -> bool:
    """In Fast NMS any better candidate suppresses. One may do so here, and none surely does."""
    box, label = side.nms_boxes[index][0], side.labels[index]
    columns = slice(None) if selection.across_classes else [label]
    lead = candidates.finished["scores"][:, columns] - side.scores[index]
    excess = nms_overlap(box, candidates.nms_boxes, selection)[:, None] - selection.iou_threshold
    others = (candidates.nms_boxes != box).any(1, keepdims=True)

    def suppressed(sign: int) -> bool:
        entering = candidates.admitted(sign * tie)[:, columns] & others & (lead > -sign * tie)
        return bool((entering & (excess > -sign * _TIED_IOUS * side.leeway)).any())

    return suppressed(1) and not suppressed(-1)
