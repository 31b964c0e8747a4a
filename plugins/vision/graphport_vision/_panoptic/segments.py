"""Merging masks into segments on the host, and comparing and drawing those.

Each way to merge also tells whether it met a tie: a mask that rounding could have kept or dropped.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import cv2
import numpy as np
from PIL import Image

from graphport.plugin import Tensors
from graphport_vision._description import Array
from graphport_vision._detection.description import Detections
from graphport_vision._drawing import Pen, colour_of
from graphport_vision._host_ops import HostOps
from graphport_vision._panoptic.description import (
    QUERY_LOGITS,
    QUERY_MASKS,
    QuerySegmenter,
    Segments,
    StackedSegmenter,
)
from graphport_vision._segmentation.masks import unpadded

_TIED_SCORES, _TIED_PIXELS = 1e-4, 2
#: In a record, the pixels that rounding could give to another segment.
AMBIGUOUS = "ambiguous"

#: Rounding moves pixels at which two masks are tied.
DIFFERING_SHARE, _DIFFERING_PIXELS = 2e-4, 2


def merge_queries(
    outputs: Tensors, sample: Tensors, model: QuerySegmenter, names: tuple[str, ...]
) -> tuple[Segments, bool, Array]:
    """Also gives the pixels at which the best two queries are tied."""
    probabilities = HostOps().softmax(outputs[QUERY_LOGITS][0])
    scores, labels = probabilities.max(1), probabilities.argmax(1)
    objects = labels < probabilities.shape[1] - 1
    tied = bool((objects & (np.abs(scores - model.score_threshold) <= _TIED_SCORES)).any())
    queries = np.flatnonzero(objects & (scores > model.score_threshold))
    own_areas = []

    def weighed(query: int) -> Array:
        logits = _at_original(outputs[QUERY_MASKS][0, query], sample)
        own_areas.append(np.count_nonzero(logits >= 0))
        return np.asarray(scores[query] * HostOps().sigmoid(logits))

    winners, highest, second = _best(map(weighed, queries.tolist()), sample)
    won = np.bincount(winners.ravel() + 1, minlength=len(queries) + 1)[1:]
    spare = won - model.least_share * np.array(own_areas)
    present = (won > 0) & (np.array(own_areas) > 0)
    tied |= bool((present & (np.abs(spare) <= _TIED_PIXELS) & (won > _TIED_PIXELS)).any())
    kept = np.append(present & (spare >= 0), False)[winners]
    if model.inside_only:
        kept &= highest >= np.append(scores[queries], 0)[winners] / 2
    segments = _segments(np.where(kept, winners, -1), labels[queries], model.things, names)
    return segments, tied, second > highest * (1 - _TIED_SCORES)


def merge_stack(
    found: Detections, logits: Array, sample: Tensors, model: StackedSegmenter
) -> tuple[Segments, bool]:
    """``logits`` are the stuff's, [S + 1, h, w]."""
    things, stuff, tied = model.decoding.classes, len(logits) - 1, False
    owners, *_ = _best((_at_original(plane, sample) for plane in logits), sample)
    for index, mask in enumerate(found.masks or ()):
        free = mask & (owners <= stuff)
        area = np.count_nonzero(mask)
        excess = area - np.count_nonzero(free) - model.most_overlap * area
        tied |= bool(abs(excess) <= _TIED_PIXELS < area * model.most_overlap)
        if excess <= 0:
            owners[free] = stuff + 1 + index
    areas = np.bincount(owners.ravel(), minlength=stuff + 1 + len(found))
    tied |= bool(((np.abs(areas - model.least_stuff) <= _TIED_PIXELS) & (areas > 0))[:stuff].any())
    kept = np.concatenate([areas[:stuff] >= model.least_stuff, [False], np.ones(len(found), bool)])
    labels = np.concatenate([things + np.arange(stuff + 1), found.labels])
    return _segments(np.where(kept[owners], owners, -1), labels, things, found.class_names), tied


def _at_original(logits: Array, sample: Tensors) -> Array:
    whole = cv2.resize(logits, sample["pixels"].shape[1::-1])
    return cv2.resize(unpadded(whole, sample), sample["original_size"][::-1].tolist())


def _best(planes: Iterable[Array], sample: Tensors) -> tuple[Array, Array, Array]:
    """Each pixel's best plane, or -1 if there is none, and its two highest values."""
    highest = np.full(sample["original_size"].tolist(), -np.inf, np.float32)
    winners, second = np.full(highest.shape, -1, np.int32), highest.copy()
    for index, plane in enumerate(planes):
        winners[plane > highest] = index
        np.maximum(second, np.minimum(highest, plane), out=second)
        np.maximum(highest, plane, out=highest)
    return winners, highest, second


def _segments(owners: Array, labels: Array, things: int, names: Sequence[str]) -> Segments:
    """Owners that have pixels become segments, and those of one kind of stuff become one."""
    present = np.flatnonzero(np.bincount(owners.ravel() + 1, minlength=len(labels) + 1)[1:])
    keys = np.where(labels[present] < things, present, len(labels) + labels[present])
    _, first, numbers = np.unique(keys, return_index=True, return_inverse=True)
    table = np.full(len(labels) + 1, -1, np.int32)
    table[present] = numbers
    classes = labels[present[first]].astype(np.int32)
    return Segments(table[owners], classes, classes < things, tuple(names))


def record_of(result: Segments, tied: bool) -> dict[str, Array]:
    return {"segments": result.mask, "segment_labels": result.labels, "tied": np.array(tied)}


def intersection_table(first: Array, second: Array, rows: int, columns: int) -> Array:
    """How many pixels each segment of one mask shares with each of another. The last is none."""
    pairs = first.ravel().astype(np.int64) % (rows + 1) * (columns + 1) + second.ravel() % (
        columns + 1
    )
    return np.bincount(pairs, minlength=(rows + 1) * (columns + 1)).reshape(rows + 1, columns + 1)


def differing_pixels(expected: Tensors, actual: Tensors) -> int:
    """Those outside the pairs of one class that share the most with each other."""
    wanted, given = (np.append(side["segment_labels"], -1) for side in (expected, actual))
    shared = intersection_table(
        expected["segments"], actual["segments"], len(wanted) - 1, len(given) - 1
    )
    shared *= wanted[:, None] == given
    return int(expected["segments"].size - min(shared.max(0).sum(), shared.max(1).sum()))


def compare_segments(
    expected: Tensors, actual: Tensors, share: float = DIFFERING_SHARE
) -> tuple[int, str | None]:
    wanted, given = expected["segments"], actual["segments"]
    if wanted.shape != given.shape:
        return 0, f"the mask has shape {list(given.shape)}, not {list(wanted.shape)}"
    if AMBIGUOUS in expected:
        expected, actual = (
            {**side, "segments": np.where(expected[AMBIGUOUS], -1, side["segments"])}
            for side in (expected, actual)
        )
    differing = differing_pixels(expected, actual)
    if differing <= _DIFFERING_PIXELS + share * wanted.size:
        return len(expected["segment_labels"]), None
    if expected["tied"] or actual["tied"]:
        return 0, None
    return 0, f"{differing} of {wanted.size} pixels lie in other segments than in the source"


def draw_segments(picture: Image.Image, result: Segments) -> None:
    colours = np.array([*map(colour_of, range(len(result))), (0, 0, 0)], np.uint8)
    picture.paste(Image.blend(picture, Image.fromarray(colours[result.mask]), 0.5))
    pen = Pen(picture)
    for index, name in enumerate(result.names):
        rows, columns = np.nonzero(result.mask == index)
        row = rows[len(rows) // 2]  # the middle of its middle row, which lies inside it
        pen.caption(float(np.median(columns[rows == row])), float(row), name, colour_of(index))
