"""Thresholds and NMS on the host, for graphs that stop before them."""

from __future__ import annotations

import numpy as np

from graphport.plugin import Tensors
from graphport_vision._detection.admit import NOT_DROPPED, admit
from graphport_vision._detection.description import Admission, Decoding, Selection
from graphport_vision._host_ops import HostOps
from graphport_vision._image_model import Array


def strict_threshold(selection: Selection) -> Array:
    """The float32 value that a score must exceed."""
    threshold = np.array([selection.score_threshold], np.float32)
    if not selection.score_inclusive:
        return threshold
    # The neighbour of 0 is subnormal, which a runtime may flush back to 0.
    return np.nextafter(threshold, np.float32(-1)) if threshold[0] > 0 else threshold - 1


def overlaps(box: Array, others: Array, extent_offset: float) -> Array:
    """IoU of one box with others. A box with crossed corners overlaps nothing."""

    def area(low: Array, high: Array) -> Array:
        sides = np.maximum(high - low + extent_offset, 0)
        return np.asarray(sides[..., 0] * sides[..., 1])

    shared = area(np.maximum(box[:2], others[:, :2]), np.minimum(box[2:], others[:, 2:]))
    union = area(box[:2], box[2:]) + area(others[:, :2], others[:, 2:]) - shared
    return np.asarray(shared / np.maximum(union, np.finfo(np.float32).tiny))


def admitted(
    decoded: Tensors,
    decoding: Decoding,
    selection: Selection,
    size: tuple[int, int],
    slack: float = 0,
) -> Array:
    """Which of one image's pairs of box and class pass the model's rules: [N, C].

    ``size`` is the input's.
    """
    grids = [
        (-(-size[0] // level.stride), -(-size[1] // level.stride)) for level in decoding.levels
    ]
    rules, threshold = selection.admission or Admission(), strict_threshold(selection)
    return np.asarray(
        admit(HostOps(), decoded, decoding, grids, rules, threshold, slack)[0] > NOT_DROPPED
    )


def cut_score(
    decoded: Tensors, decoding: Decoding, selection: Selection, size: tuple[int, int]
) -> Tensors:
    """As "cut", the lowest score that ``max_candidates`` lets in; nothing if it lets in all."""
    if not selection.max_candidates:
        return {}
    return cut_among(decoded["scores"][0][admitted(decoded, decoding, selection, size)], selection)


def cut_among(scores: Array, selection: Selection) -> Tensors:
    cap = selection.max_candidates or scores.size
    return {"cut": np.asarray(np.partition(scores, -cap)[-cap])} if scores.size > cap else {}


def select(
    decoded: Tensors, decoding: Decoding, selection: Selection, size: tuple[int, int]
) -> dict[str, Array]:
    """One image's detections, best first, from its decoded tensors."""
    boxes, scores = decoded["boxes"][0], decoded["scores"][0]
    rows, labels = np.nonzero(admitted(decoded, decoding, selection, size))
    waiting = np.argsort(-scores[rows, labels], kind="stable")[: selection.max_candidates]
    kept: list[int] = []
    while waiting.size and len(kept) < selection.max_detections:
        best, waiting = waiting[0], waiting[1:]
        kept.append(best)
        rivals = np.flatnonzero(labels[waiting] == labels[best])
        iou = overlaps(boxes[rows[best]], boxes[rows[waiting[rivals]]], selection.extent_offset)
        waiting = np.delete(waiting, rivals[iou > np.float32(selection.iou_threshold)])
    rows, labels = rows[kept], labels[kept]
    found = {name: array[0, rows] for name, array in decoded.items() if name != "factors"}
    return found | {"scores": scores[rows, labels], "labels": labels.astype(np.int32)}
