"""Thresholds and NMS on the host, for graphs that stop before them."""

from __future__ import annotations

import numpy as np

from graphport.plugin import Tensors
from graphport_onnx import Admission, Selection, Voting
from graphport_vision._description import Array
from graphport_vision._detection.boxes import box_iou, nms_overlap
from graphport_vision._detection.decode import NOT_DROPPED, pre_nms_filter
from graphport_vision._detection.description import Decoding
from graphport_vision._detection.masks import coarse_masks
from graphport_vision._host_ops import HostOps
from graphport_vision._names import KEPT, KEPT_PREFIX, MASK_COEFFICIENTS, MASKS, PROTOTYPES

_BLOCK = 128


def strict_threshold(selection: Selection) -> Array:
    """The float32 value that a score must exceed."""
    threshold = np.array([selection.score_threshold], np.float32)
    if not selection.score_inclusive:
        return threshold
    # The neighbour of 0 is subnormal, which a runtime may flush back to 0.
    return np.nextafter(threshold, np.float32(-1)) if threshold[0] > 0 else threshold - 1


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
        pre_nms_filter(HostOps(), decoded, decoding, grids, rules, threshold, slack)[0]
        > NOT_DROPPED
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
    entering = admitted(decoded, decoding, selection, size)
    rows, labels = np.nonzero(entering)
    waiting = np.argsort(-scores[rows, labels], kind="stable")[: selection.max_candidates]
    rows, labels = rows[waiting], labels[waiting]
    groups = labels * (not selection.across_classes)
    if selection.soft:
        kept, final = _soft(boxes[rows], scores[rows, labels], groups, selection)
    else:
        kept = _greedy(boxes[rows], groups, selection)
        final = scores[rows, labels][kept]
    rows, labels = rows[kept], labels[kept]
    found = {name: array[0, rows] for name, array in decoded.items() if name != "factors"}
    if selection.voting:
        found["boxes"] = voted(rows, labels, boxes, scores * entering, selection.voting)
    return found | {"scores": final, "labels": labels.astype(np.int32)}


def voted(rows: Array, labels: Array, boxes: Array, scores: Array, rule: Voting) -> Array:
    """Where those rows' boxes move. ``scores`` are 0 for the pairs that have no vote."""
    iou = box_iou(boxes[rows, None], boxes, 0)
    votes = np.exp(-((1 - iou) ** 2) / rule.variance) * (iou > rule.least_overlap)
    votes *= scores[:, labels].T
    total = votes.sum(1, keepdims=True)
    moved = votes @ boxes / np.where(total > 0, total, 1)
    return np.asarray(np.where(total > 0, moved, boxes[rows]), np.float32)


def builtin_nms_detections(
    decoded: Tensors, maps: Tensors, selection: Selection
) -> dict[str, Array]:
    """The detections of a network that does its own NMS, with all that it has made for them."""
    rows = maps[KEPT][0, : selection.max_detections]
    scores = decoded["scores"][0, rows]
    passing = (rows >= 0) & (scores.max(1) > strict_threshold(selection))
    return {
        "boxes": decoded["boxes"][0, rows[passing]],
        "scores": scores[passing].max(1),
        "labels": scores[passing].argmax(1).astype(np.int32),
        **{
            name.removeprefix(KEPT_PREFIX): array[0, : len(rows)][passing]
            for name, array in maps.items()
            if name.startswith(KEPT_PREFIX) and name != KEPT
        },
    }


def detections(
    decoded: Tensors, maps: Tensors, decoding: Decoding, selection: Selection, size: tuple[int, int]
) -> dict[str, Array]:
    """As ``select``, with any coarse masks. ``maps`` are the outputs that those come from."""
    if decoding.has_builtin_nms:
        return builtin_nms_detections(decoded, maps, selection)
    found = select(decoded, decoding, selection, size)
    if rule := decoding.masks:
        found[MASKS] = coarse_masks(found.pop(MASK_COEFFICIENTS), maps[PROTOTYPES][0], rule)
    return found


def _greedy(boxes: Array, labels: Array, selection: Selection) -> list[int]:
    """The places of the boxes that NMS keeps, which come best first.

    Block by block, so that those past the last detection are never looked at.
    """

    def clash(first: Array, second: Array) -> Array:
        iou = nms_overlap(boxes[first, None], boxes[second], selection)
        rivals = labels[first, None] == labels[second]
        return np.asarray(rivals & (iou > np.float32(selection.iou_threshold)))

    kept: list[int] = []
    room = np.full(labels.max(initial=0) + 1, selection.max_per_class or selection.max_detections)
    for start in range(0, len(boxes), _BLOCK):
        block = np.arange(start, min(start + _BLOCK, len(boxes)))
        earlier = np.arange(start) if selection.fast else np.array(kept, np.intp)
        clashes, beaten = clash(block, block), np.asarray(clash(earlier, block).any(0))
        if selection.fast:
            beaten |= np.triu(clashes, 1).any(0)
        for row, place in enumerate(block.tolist()):
            if not beaten[row] and room[labels[place]]:
                kept.append(place)
                room[labels[place]] -= 1
                if len(kept) == selection.max_detections:
                    return kept
                beaten |= clashes[row]
    return kept


def _soft(
    boxes: Array, scores: Array, groups: Array, selection: Selection
) -> tuple[list[int], Array]:
    """The places of the boxes in the order in which soft NMS takes them, and their new scores."""
    rule, scores = selection.soft, scores.copy()
    assert rule
    kept: list[int] = []
    final = []
    while scores.max(initial=0) > max(rule.least_score, 0) and len(kept) < selection.max_detections:
        kept.append(best := int(scores.argmax()))
        final.append(scores[best])
        iou = box_iou(boxes[best], boxes, selection.extent_offset) * (groups == groups[best])
        if rule.method == "gaussian":
            scores *= np.exp(-(iou**2) / rule.sigma)
        else:
            scores *= np.where(iou < np.float32(selection.iou_threshold), 1, 1 - iou)
        scores[best] = 0
    return kept, np.array(final, np.float32)
