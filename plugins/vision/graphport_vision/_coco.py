"""AP as COCO defines it, with each image matched at once so that only the outcomes are kept."""

from __future__ import annotations

import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from graphport_vision._description import Array
from graphport_vision._detection.average_precision import interpolated_area

_LIMITS = np.linspace(0.5, 0.95, 10)
#: COCO's "all areas" go from 0 to this.
_LARGEST_AREA = 1e10


class Outcomes:
    """For each class: its number of objects, and its detections' scores and outcomes."""

    def __init__(self, limits: int) -> None:
        self.objects: Counter[int] = Counter()
        self._limits = limits
        self._scores: dict[int, array[float]] = defaultdict(lambda: array("d"))
        self._outcomes: dict[int, bytearray] = defaultdict(bytearray)

    def add(self, label: int, scores: Array, hits: Array, counted: Array) -> None:
        """``hits`` and ``counted`` are boolean, [detections, overlap limits]."""
        self._scores[label].extend(scores.tolist())
        self._outcomes[label] += np.packbits(np.hstack([hits, counted]), axis=1).tobytes()

    def means(self, recalls: int) -> tuple[Array, Array]:
        """AP, which is read at so many ``recalls``, and AR: in points, for each overlap limit."""
        points, classes = np.linspace(0, 1, recalls), []
        for label, total in sorted((+self.objects).items()):
            order = np.argsort(-np.array(self._scores[label]), kind="stable")
            packed = np.frombuffer(self._outcomes[label], np.uint8)
            rows = packed.reshape(-1, math.ceil(2 * self._limits / 8))[order]
            columns = np.unpackbits(rows, axis=1, count=2 * self._limits).T[..., None]
            classes.append(
                [
                    (interpolated_area(hits, counted, total, points), hits.sum() / total)
                    for hits, counted in zip(*np.split(columns, 2), strict=True)
                ]
            )
        means = 100 * np.mean(classes, 0) if classes else np.full((self._limits, 2), np.nan)
        return means[:, 0], means[:, 1]


class CocoScore:
    """COCO's AP and AR over all areas, with the ``most`` best detections of a class in an image."""

    def __init__(self, most: int) -> None:
        self._most, self._outcomes = most, Outcomes(len(_LIMITS))

    def add(
        self,
        truths: Sequence[Mapping[str, Any]],
        labels: Array,
        scores: Array,
        areas: Array,
        similarity: Callable[[Array, Sequence[Mapping[str, Any]]], Array],
    ) -> None:
        """One image.

        Args:
            truths: Its objects, each with a category_id, an area, iscrowd and perhaps ignore.
            labels: Of its detections.
            scores: Likewise.
            areas: Likewise.
            similarity: Gives IoU or OKS [rows, objects] for rows of the detections and objects.
        """
        by_label = defaultdict(list)
        for truth in truths:
            by_label[truth["category_id"]].append(truth)
            self._outcomes.objects[truth["category_id"]] += not _ignored(truth)
        order, in_range = np.argsort(-scores, kind="stable"), _in_range(areas)
        for label in set(labels.tolist()):
            rows = order[labels[order] == label][: self._most]
            hits = excused = np.zeros((len(rows), len(_LIMITS)), bool)
            if objects := by_label[label]:
                hits, excused = _match(similarity(rows, objects), objects)
            self._outcomes.add(label, scores[rows], hits, hits | ~excused & in_range[rows, None])

    def figures(self) -> dict[str, float]:
        """In points, from 0 to 100."""
        precision, recall = self._outcomes.means(101)
        parts = {"AP": precision, "AP50": precision[0], "AP75": precision[5], "AR": recall}
        return {name: float(part.mean()) for name, part in parts.items()}


def box_ious(boxes: Array, truths: Sequence[Mapping[str, Any]]) -> Array:
    """For float64 boxes as x, y, width, height. Of a crowd, only the part in the box counts."""
    ours, theirs = boxes[:, None], np.array([truth["bbox"] for truth in truths])[None]
    ends = np.minimum(ours[..., :2] + ours[..., 2:], theirs[..., :2] + theirs[..., 2:])
    shared = (ends - np.maximum(ours[..., :2], theirs[..., :2])).clip(0).prod(2)
    own, crowds = ours[..., 2:].prod(2), [truth["iscrowd"] for truth in truths]
    union = np.where(crowds, own, own + theirs[..., 2:].prod(2) - shared)
    return np.asarray(shared / np.where(shared > 0, union, 1))


def mask_ious(
    masks: Iterable[Array], size: Sequence[int], truths: Sequence[Mapping[str, Any]]
) -> Array:
    """``masks`` gives boolean arrays of that ``size``, one at a time."""
    from faster_coco_eval.core import mask as runs  # slow to import

    found = [runs.encode(mask.astype("uint8", order="F")) for mask in masks]
    shapes = (truth["segmentation"] for truth in truths)
    wanted = [
        runs.segmToRle(shape if isinstance(shape, dict) else [*map(list, shape)], size[1], size[0])
        for shape in shapes
    ]
    return np.asarray(runs.iou(found, wanted, [truth["iscrowd"] for truth in truths]))


def keypoint_similarities(
    sigmas: Array, points: Array, truths: Sequence[Mapping[str, Any]]
) -> Array:
    """OKS of float64 ``points`` [poses, K, 2]."""
    columns = []
    for truth in truths:
        wanted, box = truth["keypoints"], np.array(truth["bbox"])
        if (labelled := wanted[:, 2] > 0).any():
            gaps = points - wanted[:, :2]
        else:  # then it is the distance from its box, made three times as large
            gaps = points - points.clip(box[:2] - box[2:], box[:2] + 2 * box[2:])
            labelled = ~labelled
        errors = (gaps**2).sum(2) / (2 * sigmas) ** 2 / (truth["area"] + np.spacing(1)) / 2
        columns.append(np.exp(-errors[:, labelled]).mean(1))
    return np.stack(columns, 1)


def _in_range(areas: Any) -> Any:
    return (areas >= 0) & (areas <= _LARGEST_AREA)


def _ignored(truth: Mapping[str, Any]) -> bool:
    return bool(truth["iscrowd"] or truth.get("ignore") or not _in_range(truth["area"]))


def _match(similarities: Array, truths: Sequence[Mapping[str, Any]]) -> tuple[Array, Array]:
    """[detections, overlap limits]: whether each finds an object, or else one that is ignored."""
    # Reversed, since the last of equally near objects is taken.
    similarities, truths = similarities[:, ::-1], truths[::-1]
    ignored = np.array([_ignored(truth) for truth in truths])
    crowds = np.array([truth["iscrowd"] for truth in truths], bool)
    hits, excused = np.zeros((2, len(similarities), len(_LIMITS)), bool)
    free = np.ones((len(_LIMITS), len(truths)), bool)
    for row in np.flatnonzero((similarities >= _LIMITS[0]).any(1)):
        near = free & (similarities[row] >= _LIMITS[:, None])
        hits[row], matched = (near & ~ignored).any(1), near.any(1)
        excused[row] = matched & ~hits[row]
        best = np.where(near & (ignored != hits[row, :, None]), similarities[row], -1).argmax(1)
        free[matched, best[matched]] = crowds[best[matched]]
    return hits, excused
