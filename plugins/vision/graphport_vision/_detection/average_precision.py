"""COCO's AP in a form that can be summed anew for each bootstrap draw, with labels or without."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from graphport_vision._description import Array
from graphport_vision._detection.boxes import iou_matrix, is_rotated
from graphport_vision._detection.description import Detections

#: How far a true box's sides lie from a detector's, as a share of its size.
_SCATTER = 0.07
# Each object has draws of its own, or the luck of one set would bias every estimate alike.
_DRAWS = np.random.default_rng(0).standard_normal((251, 32, 4))
_SHIFTS = _SCATTER * np.concatenate([_DRAWS, -_DRAWS], axis=1)


@dataclass(frozen=True)
class Objects:
    """What one image holds: by its labels, or by what the FP32 model finds."""

    boxes: Array
    labels: Array
    #: The chance that each is real. None for labels.
    probabilities: Array | None = None
    crowds: Array | None = None


@dataclass(frozen=True)
class Tally:
    scores: Array
    labels: Array
    #: [detections, overlap limits]: the chance of being right, and whether it counts at all.
    hits: Array
    counted: Array
    #: The objects' labels, and how much each counts.
    object_labels: Array
    object_weights: Array


def tally(objects: Objects, found: Detections, limits: Array, most: int) -> Tally:
    """Match the best ``most`` detections of each class, best first."""
    hits = np.zeros((len(found), len(limits)), np.float32)
    counted = np.zeros(hits.shape, bool)
    crowds = np.zeros(len(objects.labels), bool) if objects.crowds is None else objects.crowds
    for label in np.unique(found.labels):
        rows, among = np.flatnonzero(found.labels == label)[:most], objects.labels == label
        counted[rows] = True
        if not among.any():
            continue
        boxes, truths = found.boxes[rows], objects.boxes[among]
        if objects.probabilities is None:
            ious = iou_matrix(boxes, truths, crowds[among])
            hits[rows], counted[rows] = match(ious, crowds[among], limits)
        else:
            hits[rows] = _match_softly(boxes, truths, objects.probabilities[among], limits)
    if objects.probabilities is None and not is_rotated(found.boxes):
        sides = found.boxes[:, 2:] - found.boxes[:, :2]
        counted[sides.prod(1) < 0] = False  # as COCO leaves out a negative area
    weights = ~crowds if objects.probabilities is None else objects.probabilities
    return Tally(found.scores, found.labels, hits, counted, objects.labels, weights)


def of_class(whole: Tally, label: int) -> Tally:
    rows, among = whole.labels == label, whole.object_labels == label
    found = whole.scores[rows], whole.labels[rows], whole.hits[rows], whole.counted[rows]
    return Tally(*found, whole.object_labels[among], whole.object_weights[among])


def match(ious: Array, crowds: Array, limits: Array) -> tuple[Array, Array]:
    """``Tally.hits`` and ``Tally.counted``, from how alike each detection is to each object."""
    hits = np.zeros((len(ious), len(limits)), bool)
    free = np.tile(~crowds, (len(limits), 1))
    each = np.arange(len(limits))
    for row in np.flatnonzero(ious.max(1) >= limits[0]):
        open_ious = np.where(free, ious[row], -1)
        best = open_ious.argmax(1)
        hits[row] = open_ious[each, best] >= limits
        free[each, best] &= ~hits[row]
    in_crowd = ious[:, crowds].max(1, initial=0)[:, None] >= limits
    return hits, hits | ~in_crowd


def _match_softly(boxes: Array, pseudo_labels: Array, probabilities: Array, limits: Array) -> Array:
    """Each box is given the guess that it overlaps most, and that lies somewhere near there."""
    rows, columns = greedy_pairs(iou_matrix(boxes, pseudo_labels), probabilities)
    paired = pseudo_labels[columns]
    shifts = _SHIFTS[np.nan_to_num(64 * paired.sum(1)).astype(np.int64) % len(_SHIFTS)]
    if is_rotated(paired):  # the centre and the sides move as they would with the four edges
        low, high, sides = shifts[..., :2], shifts[..., 2:], paired[:, None, 2:4]
        centres = (low + high) / 2 * sides.min(2, keepdims=True)
        moves = np.concatenate([centres, (high - low) * sides, 0 * low[..., :1]], 2)
    else:
        moves = np.tile(paired[:, 2:] - paired[:, :2], 2)[:, None] * shifts
    reached = iou_matrix(boxes[rows, None], paired[:, None] + moves)[:, 0, :, None] >= limits
    hits = np.zeros((len(boxes), len(limits)))
    hits[rows] = probabilities[columns, None] * reached.mean(1)
    return hits


def greedy_pairs(ious: Array, probabilities: Array) -> tuple[list[int], list[int]]:
    """Detections, best first, each with the likeliest of the guesses that are still free."""
    ious, rows, columns = ious.copy(), [], []
    for row in np.flatnonzero(ious.max(1, initial=0) > 0.3).tolist():
        worth = np.where(ious[row] > 0.3, probabilities * ious[row] ** 4, 0)
        if worth[best := int(worth.argmax())] > 0:
            rows.append(row)
            columns.append(best)
            ious[:, best] = 0
    return rows, columns


def scorer(tallies: Sequence[Tally], soft: bool, recalls: int = 101) -> Callable[[Array], float]:
    """AP in points, given how often each image counts. It is read at so many ``recalls``."""
    area = _soft_area if soft else partial(interpolated_area, recalls=np.linspace(0, 1, recalls))

    def joined(name: str) -> Array:
        return np.concatenate([getattr(each, name) for each in tallies])

    images = np.arange(len(tallies))
    order = np.argsort(-joined("scores"), kind="stable")
    image = images.repeat([len(each.scores) for each in tallies])[order]
    labels, hits, counted = (joined(name)[order] for name in ("labels", "hits", "counted"))
    object_image = images.repeat([len(each.object_labels) for each in tallies])
    object_labels, object_weights = joined("object_labels"), joined("object_weights")
    rows = {label: np.flatnonzero(labels == label) for label in np.unique(object_labels).tolist()}

    def score(times: Array) -> float:
        totals = np.bincount(object_labels, object_weights * times[object_image])
        figures, weights = [], []
        for label, mine in rows.items():
            if totals[label] > 0:
                drawn = mine[times[image[mine]] > 0]
                weight = times[image[drawn], None]
                figures.append(area(hits[drawn] * weight, counted[drawn] * weight, totals[label]))
                weights.append(-math.expm1(-totals[label]) if soft else 1)  # that the class occurs
        return 100 * float(np.average(figures, weights=weights)) if figures else math.nan

    return score


def interpolated_area(hits: Array, counted: Array, total: float, recalls: Array) -> float:
    right = hits.cumsum(0, np.float64)
    precision = right / np.maximum(counted.cumsum(0), 1)
    best = np.maximum.accumulate(np.vstack([precision, np.zeros(hits.shape[1])])[::-1])[::-1]
    columns = zip(best.T, (right / total).T, strict=True)
    return float(np.mean([column[np.searchsorted(recall, recalls)] for column, recall in columns]))


def _soft_area(hits: Array, counted: Array, total: float) -> float:
    precision = hits.cumsum(0) / np.maximum(counted.cumsum(0), 1)
    return float((precision * hits).sum(0).mean() / total)
