"""Finding a detector's boxes and scores among the outputs of its file.

A layout says in which columns they lie. What exporters vary beyond that is read off the file's
outputs for some photos, and outputs that cannot be what the layout says are refused.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from graphport.plugin import RequestError, Tensors
from graphport_layouts._facts import Facts

_ROUNDING = 1e-2
#: Boxes from 0 to 1 reach a little beyond the image. In pixels nearly all are far above this.
_LARGEST_SHARE = 4
_BACKGROUND_SHARE = 0.8


class MisfitError(RequestError):
    def __init__(self, wanted: str) -> None:
        super().__init__(wanted, "")


@dataclass(frozen=True)
class Columns:
    """A part of the last axis of an output [B, N, values]."""

    output: str
    start: int
    end: int


@dataclass(frozen=True, kw_only=True)
class Layout:
    boxes: Columns
    #: For each class, or with ``labels`` for that class alone.
    scores: Columns
    #: The file gives finished detections, each of one class.
    labels: Columns | None = None
    objectness: Columns | None = None
    angle: Columns | None = None
    keypoints: Columns | None = None
    mask_coefficients: Columns | None = None
    prototypes: str | None = None
    #: The first output is [B, values, N].
    transposed: bool = False
    #: Boxes are a centre and a size, and not corners. They go from 0 to 1, and are not in pixels.
    centres: bool = False
    shares: bool = False

    def part(self, outputs: Tensors, columns: Columns) -> Any:
        array = outputs[columns.output]
        array = array[..., None] if array.ndim == 2 else array
        return (array.swapaxes(1, 2) if self.transposed else array)[
            ..., columns.start : columns.end
        ]


def find_layout(name: str, seen: Sequence[Tensors], facts: Facts) -> Layout:
    """``seen`` are the file's outputs for some photos."""
    classes = len(facts.labels) or None
    layout = _FINDERS[name](seen, facts, classes)
    boxes, scores = (
        np.concatenate([layout.part(each, columns)[0] for each in seen])
        for columns in (layout.boxes, layout.scores)
    )
    if not (-_ROUNDING <= scores.min(initial=0) <= scores.max(initial=0) <= 1 + _ROUNDING):
        raise MisfitError(
            f"scores from 0 to 1, and these go from {scores.min():.3g} to {scores.max():.3g}"
        )
    boxes = boxes[scores.max(1) > 0]
    sides = boxes[:, 2:] if layout.centres else boxes[:, 2:] - boxes[:, :2]
    if (sides < -_ROUNDING).any(1).sum() > 0.1 * len(boxes):
        form = "a centre and a size" if layout.centres else "x1, y1, x2, y2"
        raise MisfitError(f"boxes as {form}, and many of these would have negative sides")
    if layout.labels:
        labels = np.concatenate([layout.part(each, layout.labels)[0] for each in seen])
        if (labels % 1).any() or (classes and labels.max(initial=0) >= classes):
            raise MisfitError(
                f"whole labels below the number of classes, and one is {labels.max():g}"
            )
    shares = bool(len(boxes) and np.percentile(np.abs(boxes).max(1), 90) < _LARGEST_SHARE)
    return replace(layout, shares=shares or layout.shares)


def _yolov8(seen: Sequence[Tensors], facts: Facts, classes: int | None) -> Layout:
    tables = [name for name, each in seen[0].items() if each.ndim == 3]
    maps = [name for name, each in seen[0].items() if each.ndim == 4]
    rotated, points = facts.task == "rotated-detection", facts.keypoints[0] * facts.keypoints[1]
    masked = facts.masks or (not facts.labels and len(maps) == 1)
    extras = seen[0][maps[0]].shape[1] if masked and maps else points + rotated
    wanted = f"one output [B, {4 + classes + extras if classes else '4 + classes'}, candidates]"
    if len(tables) != 1 or len(maps) != masked or len(seen[0]) != 1 + masked:
        raise MisfitError(wanted + ", and the prototypes of its masks" * masked)
    name, lengths = tables[0], seen[0][tables[0]].shape[1:]
    # Older exports of YOLOv10 do not say so, and with two classes their shape would fit.
    if lengths[1] == 6 and not extras and not any((each[name][..., 5] % 1).any() for each in seen):
        return _yolov10(seen, facts, classes)
    values = 4 + classes + extras if classes else min(lengths)
    # ultralytics itself puts the values last only for RT-DETR, whose images are not letterboxed.
    allowed = lengths if facts.origin == Facts.origin else lengths[:1]
    if values not in allowed or values <= 4 + extras:
        raise MisfitError(wanted)
    last = Columns(name, values - extras, values)
    return Layout(
        boxes=Columns(name, 0, 4),
        scores=Columns(name, 4, values - extras),
        angle=last if rotated else None,
        keypoints=last if points else None,
        mask_coefficients=last if masked else None,
        prototypes=maps[0] if masked else None,
        transposed=lengths[0] == values,
        centres=True,
    )


def _yolov5(seen: Sequence[Tensors], facts: Facts, classes: int | None) -> Layout:
    """Older exports also give the raw maps, which have five axes."""
    (name, table), *others = seen[0].items()
    wanted = f"an output [B, candidates, {5 + classes if classes else '5 + classes'}]"
    if table.ndim != 3 or any(each.ndim != 5 for _, each in others):
        raise MisfitError(wanted)
    candidates, values = table.shape[1:]
    if values != 5 + (classes or values - 5) or not 5 < values < candidates:
        raise MisfitError(wanted)
    return Layout(
        boxes=Columns(name, 0, 4),
        objectness=Columns(name, 4, 5),
        scores=Columns(name, 5, values),
        centres=True,
    )


def _yolov10(seen: Sequence[Tensors], facts: Facts, classes: int | None) -> Layout:
    (name, table), *others = seen[0].items()
    if others or table.shape[2:] != (6,) or facts.task != "detection":
        raise MisfitError("one output [B, detections, 6], of a box, a score and a label")
    return Layout(boxes=Columns(name, 0, 4), scores=Columns(name, 4, 5), labels=Columns(name, 5, 6))


def _rt_detr(seen: Sequence[Tensors], facts: Facts, classes: int | None) -> Layout:
    return replace(_yolov10(seen, facts, classes), centres=True, shares=True)


def _dets_labels(seen: Sequence[Tensors], facts: Facts, classes: int | None) -> Layout:
    by_rank = {each.ndim: name for name, each in seen[0].items()}
    if len(seen[0]) != 2 or by_rank.keys() != {2, 3} or seen[0][by_rank[3]].shape[2] != 5:
        raise MisfitError("two outputs: dets [B, detections, 5], and labels [B, detections]")
    dets, labels = by_rank[3], by_rank[2]
    return Layout(
        boxes=Columns(dets, 0, 4), scores=Columns(dets, 4, 5), labels=Columns(labels, 0, 1)
    )


def _boxes_scores(seen: Sequence[Tensors], facts: Facts, classes: int | None) -> Layout:
    shapes = {name: each.shape for name, each in seen[0].items()}

    def unlike_boxes(name: str) -> tuple[bool, ...]:
        """With four classes, the shapes do not tell the two apart."""
        values = seen[0][name]
        adds_up = np.abs(values.sum(-1) - 1).max() < _ROUNDING
        return shapes[name][2:] != (4,), adds_up, "box" not in name.lower(), values.max() <= 1

    names = sorted(shapes, key=unlike_boxes)
    rows = {shape[:-1] for shape in shapes.values()}
    if len(names) != 2 or shapes[names[0]][2:] != (4,) or len(rows) != 1:
        raise MisfitError(
            "two outputs: boxes [B, candidates, 4], and scores [B, candidates, classes]"
        )
    scores = np.concatenate([each[names[1]][0] for each in seen])
    start, end = 0, scores.shape[1]
    if end > 1 and np.abs(scores.sum(1) - 1).max() < _ROUNDING:  # a softmax, with a background
        means = scores.mean(0)
        if max(means[0], means[-1]) < _BACKGROUND_SHARE and classes != end:
            raise MisfitError("a background that is the first or the last class of a softmax")
        if max(means[0], means[-1]) >= _BACKGROUND_SHARE:
            start, end = (1, end) if means[0] > means[-1] else (0, end - 1)
    return Layout(boxes=Columns(names[0], 0, 4), scores=Columns(names[1], start, end))


_FINDERS = {
    "yolov5": _yolov5,
    "yolov8": _yolov8,
    "yolov10": _yolov10,
    "rt-detr": _rt_detr,
    "dets-labels": _dets_labels,
    "boxes-scores": _boxes_scores,
}
