"""DOTA's mAP: Pascal VOC 2007's, over 11 recalls at an IoU of 0.5."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np

from graphport.plugin import Request, RequestError, Tensors, note, read_text
from graphport_onnx.inputs import files_below
from graphport_vision._adapter import Predict
from graphport_vision._annotations import label_named
from graphport_vision._coco import Outcomes
from graphport_vision._description import Array
from graphport_vision._detection.average_precision import Objects, Tally, scorer
from graphport_vision._detection.boxes import iou_matrix
from graphport_vision._detection.description import Detections
from graphport_vision._detection.metrics import DetectionMeter
from graphport_vision._files import find_images, name_key

if TYPE_CHECKING:
    from graphport_vision._rotated.task import RotatedAdapter

RECALLS, _IOU_THRESHOLD = 11, 0.5
_HEADERS = ("imagesource:", "gsd:")


class DotaLabels:
    """A text file for each image, with a line "x1 y1 ... x4 y4 class difficult" for each object."""

    def __init__(self, labels: Sequence[str], folder: Path, annotations: Path) -> None:
        if not annotations.is_dir():
            raise RequestError(
                f"{annotations} is not a folder.",
                "Give DOTA's labelTxt folder, with a text file named after each image.",
            )
        self._label = cache(partial(label_named, labels=labels, place=str(annotations)))
        self._unknown: set[str] = set()
        files = {
            name_key(p.stem): p for p in files_below(annotations) if p.suffix.lower() == ".txt"
        }
        images = find_images([folder])
        self.objects = {
            path: self._read(file) for path in images if (file := files.get(name_key(path.stem)))
        }
        if not any(len(each.labels) for each in self.objects.values()):
            raise RequestError(
                f"{annotations} has no object of the model's classes in the images of {folder}.",
                "Give the labels that belong to the images, with the names of labels.txt.",
            )
        if spare := len(images) - len(self.objects):
            note(f"{spare} images have no file in {annotations}, and are not scored.")
        if self._unknown:
            note(f"Classes that the model lacks, such as {min(self._unknown)}, are not scored.")

    def _read(self, path: Path) -> Objects:
        boxes, labels, difficult = [], [], []
        for number, line in enumerate(read_text(path).splitlines(), 1):
            words = line.split()
            if not words or words[0].casefold().startswith(_HEADERS):
                continue
            try:
                corners = np.array(words[:8], np.float32).reshape(4, 2)
                name, hard = words[8], int(words[9]) if words[9:] else 0
                np.asarray_chkfinite(corners)
            except (IndexError, ValueError):
                raise RequestError(
                    f"Line {number} of {path} is not a DOTA label.",
                    "Give x and y of four corners, the class, and 1 if it is difficult or else 0.",
                ) from None
            if (label := self._label(name)) is None:
                self._unknown.add(name)
                continue
            centre, sides, degrees = cv2.minAreaRect(corners)
            boxes.append([*centre, *sides, math.radians(degrees)])
            labels.append(label)
            difficult.append(hard > 0)
        return Objects(
            np.reshape(boxes, (-1, 5)), np.array(labels, np.intp), crowds=np.array(difficult, bool)
        )


def tally(objects: Objects, found: Detections) -> Tally:
    """A detection goes to the object that it overlaps most, even if that one is taken."""
    assert objects.crowds is not None
    hits, counted = np.zeros((len(found), 1), bool), np.ones((len(found), 1), bool)
    alike = iou_matrix(found.boxes, objects.boxes) * (found.labels[:, None] == objects.labels)
    free = ~objects.crowds
    for row in np.flatnonzero(alike.max(1, initial=0) >= _IOU_THRESHOLD):
        best = alike[row].argmax()
        hits[row], counted[row], free[best] = free[best], not objects.crowds[best], False
    return Tally(found.scores, found.labels, hits, counted, objects.labels, ~objects.crowds)


def score_rotated(predict: Predict, labels: DotaLabels) -> dict[str, float | int]:
    """In points, from 0 to 100."""
    outcomes, count = Outcomes(1), 0
    for path, pixels in predict.each_image(list(labels.objects)):
        count += 1
        each = tally(labels.objects[path], predict(pixels))
        outcomes.objects.update(each.object_labels[each.object_weights].tolist())
        for label in set(each.labels.tolist()):
            rows = each.labels == label
            outcomes.add(label, each.scores[rows], each.hits[rows], each.counted[rows])
    (precision,), _ = outcomes.means(RECALLS)
    return {"mAP": float(precision), "images": count, "objects": outcomes.objects.total()}


class RotatedMeter(DetectionMeter):
    """Measures what a rotated detector has lost, in mAP. Without labels, as for any detector."""

    def __init__(self, adapter: RotatedAdapter, request: Request) -> None:
        super().__init__(adapter, request)
        self.metric = "mAP"

    def read_labels(self, folder: Path, annotations: Path) -> Any:
        return DotaLabels(self._adapter.labels, folder, annotations).objects

    def label(self, item: Any, sample: Tensors) -> Any:
        return self._truths[item]

    def tally(self, truth: Objects, result: Any) -> tuple[Tally, bool]:
        if truth.probabilities is None:
            return tally(truth, result), False
        return super().tally(truth, result)

    def scorer(self, tallies: Sequence[tuple[Tally, bool]]) -> Callable[[Array], float]:
        return scorer([tally for tally, _ in tallies], tallies[0][1], RECALLS)
