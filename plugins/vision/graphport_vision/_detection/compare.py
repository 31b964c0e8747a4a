"""Comparing two lists of detections, with room for ties and for nothing else.

Rounding can tip a score over a threshold, an overlap over the NMS limit, or the order of two
equal scores. A detection that only one side has is excused if one of those explains it, or if it
follows from one that was excused. It must also be among the model's candidates before NMS: a box
that merely moved has the score and the overlap of a tie, but was never a candidate.
"""

from __future__ import annotations

import numpy as np

from graphport.plugin import Tensors
from graphport_vision._detection.description import Selection
from graphport_vision._detection.select import overlaps
from graphport_vision._image_model import Array

#: Put before the names of the candidates' arrays among the model's results.
CANDIDATE = "candidate_"

_SCORE_GAP = 1e-3
# Corners and keypoints may differ by this many input pixels, plus this share of the box's size.
_PIXEL_GAP, _SIZE_SHARE = 0.05, 1e-3
_TIED_SCORES, _TIED_OVERLAPS = 1e-4, 1e-3


def _coordinates(found: Tensors, scale: Array, prefix: str = "") -> Array:
    """A row of corners and keypoints for each box, in the input's pixels, where NMS ran."""
    parts = [found[prefix + "boxes"].reshape(-1, 2, 2)]
    if prefix + "keypoints" in found:
        parts.append(found[prefix + "keypoints"])
    points = np.concatenate(parts, axis=1) * scale
    return np.asarray(points.reshape(len(points), 2 * points.shape[1]))


class _Side:
    def __init__(self, who: str, found: Tensors, scale: Array) -> None:
        self.who = who
        self.coordinates = _coordinates(found, scale)
        self.boxes = self.coordinates[:, :4]
        self.scores = found["scores"]
        self.labels = found["labels"]
        self.paired = np.zeros(len(self.scores), bool)
        self.excused = self.paired.copy()

    def equal_row(self, index: int, coordinates: Array, scores: Array, usable: Array) -> int | None:
        """The nearest of the usable rows that equals this side's detection."""
        rows = np.flatnonzero(usable & (np.abs(scores - self.scores[index]) <= _SCORE_GAP))
        gaps = np.abs(coordinates[rows] - self.coordinates[index]).max(axis=1)
        size = np.abs(self.boxes[index, 2:] - self.boxes[index, :2]).max()
        close = rows.size and gaps.min() <= _PIXEL_GAP + _SIZE_SHARE * size
        return int(rows[gaps.argmin()]) if close else None


def compare_detections(
    expected: Tensors, actual: Tensors, selection: Selection, scale: Array
) -> tuple[int, str | None]:
    """How many detections agree, and the first fault."""
    if np.any(np.diff(actual["scores"]) > 0):
        return 0, "the detections are not sorted by score"
    source, model = _Side("the source", expected, scale), _Side("the model", actual, scale)
    for index, label in enumerate(source.labels):
        free = ~model.paired & (model.labels == label)
        if (row := source.equal_row(index, model.coordinates, model.scores, free)) is not None:
            source.paired[index] = model.paired[row] = True
    agreeing = int(source.paired.sum())

    lonely = [
        (a, b, int(i))
        for a, b in ((source, model), (model, source))
        for i in np.flatnonzero(~a.paired)
    ]
    class_scores = actual.get(CANDIDATE + "scores")
    candidates = (
        _coordinates(actual, scale, CANDIDATE) if lonely and class_scores is not None else None
    )

    def was_candidate(side: _Side, index: int) -> bool:
        if class_scores is None or candidates is None:
            return True
        label = side.labels[index]
        known = 0 <= label < class_scores.shape[1]
        return (
            known
            and side.equal_row(index, candidates, class_scores[:, label], np.array(True))
            is not None
        )

    tie = _TIED_SCORES * float(source.scores.max(initial=0)) + 1e-6
    for side, other, index in sorted(lonely, key=lambda entry: -entry[0].scores[entry[2]]):
        if not (_is_tie(side, other, index, selection, tie) and was_candidate(side, index)):
            box = ", ".join(f"{value:.1f}" for value in side.boxes[index] / np.tile(scale, 2))
            return agreeing, (
                f"{side.who} finds class {side.labels[index]} at [{box}] with score "
                f"{side.scores[index]:.4f}, and {other.who} has no detection equal to it"
            )
        side.excused[index] = True
    return agreeing, None


def _is_tie(side: _Side, other: _Side, index: int, selection: Selection, tie: float) -> bool:
    score = side.scores[index]
    if abs(score - selection.score_threshold) <= tie:
        return True
    if len(other.scores) >= selection.max_detections and score <= other.scores[-1] + tie:
        return True
    # Otherwise a box on the other side must have suppressed it, where this side's did not.
    iou = overlaps(side.boxes[index], other.boxes, selection.extent_offset)
    rivals = (other.labels == side.labels[index]) & (other.scores >= score - tie)
    rivals &= iou > selection.iou_threshold - _TIED_OVERLAPS
    at_the_limit = np.abs(iou - selection.iou_threshold) <= _TIED_OVERLAPS
    went_first = ~other.paired & (other.scores <= score + tie)
    return bool(np.any(rivals & (at_the_limit | went_first | other.excused)))
