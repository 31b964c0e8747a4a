"""What this plugin adds to the task for plain tensors: photos to verify with, and detections.

Outputs that list detections are compared as such, and reduced precision is measured in AP.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import cv2
import numpy as np

from graphport.plugin import Adapter, Case, Meter, NetworkReference, Observation, Request, Tensors
from graphport_onnx.tensors import DetectionOutputs, TensorAdapter
from graphport_vision._description import Array
from graphport_vision._detection import average_precision
from graphport_vision._detection.average_precision import Objects, Tally
from graphport_vision._detection.boxes import iou_matrix
from graphport_vision._detection.compare import compare_detections, error_ratios
from graphport_vision._detection.description import Detections
from graphport_vision._detection.metrics import probabilities_of, unmatched_share
from graphport_vision._files import shipped_photos
from graphport_vision._images import read_image

#: Without the candidates before NMS, a box that moved looks like a tie. So few may be excused.
_MIN_MATCHED_SHARE, _EQUAL_SCORES = 0.9, 1e-6
_SATURATED = 3
#: Of further outputs, such as masks: how many values of each row count, and their RMS error.
_KEPT_VALUES, _FURTHER_GAP = 256, 0.01
FURTHER = "further/"

_IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
_MATCH_IOU, _FURTHER_LIMIT = 0.7, 0.25
#: The images of a batch are laid side by side, this far apart.
_APART = 1e5


def listed(outputs: Tensors, layout: DetectionOutputs) -> dict[str, Array]:
    """The detections of the whole batch, without the spare rows."""
    dets, labels = outputs[layout.dets], outputs[layout.labels]
    images, rows = np.nonzero(labels >= 0)
    found = {
        "images": images,
        "boxes": dets[images, rows, :4],
        "scores": dets[images, rows, 4],
        "labels": labels[images, rows],
    }
    for name, array in outputs.items():
        if name not in (layout.dets, layout.labels) and array.shape[:2] == labels.shape:
            values = array.reshape(*labels.shape, -1)
            places = np.random.default_rng(0).integers(values.shape[2], size=_KEPT_VALUES)
            found[FURTHER + name] = values[..., places][images, rows].astype(np.float32)
    return found


def is_saturated(found: Tensors) -> bool:
    """As on an input of the wrong scale. Which of the equal scores NMS takes is then chance."""
    return bool(np.count_nonzero(found["scores"] > 1 - _EQUAL_SCORES) >= _SATURATED)


def further_gaps(expected: Array, actual: Array) -> Array:
    """Each row's RMS error, as a share of the RMS of all."""
    size = max(float(np.sqrt(np.square(expected).mean())), 1e-6)
    return np.asarray(np.nan_to_num(np.sqrt(np.square(actual - expected).mean(1)) / size, nan=1))


class PhotoAdapter(TensorAdapter):
    def pixels(self, number: int, height: int, width: int) -> Array:
        photos = shipped_photos()
        return cv2.resize(read_image(photos[number % len(photos)]), (width, height))


class DetectionsAdapter(PhotoAdapter):
    @property
    def layout(self) -> DetectionOutputs:
        assert self.model.detections
        return self.model.detections

    def expect(self, reference: NetworkReference, case: Case) -> Observation:
        return self.observe(reference.run(case.sample), None, case.sample)

    def observe(self, outputs: Tensors, probed: Tensors | None, sample: Tensors) -> Observation:
        dets, labels = outputs[self.layout.dets], outputs[self.layout.labels]
        tensors = {name: each for name, each in outputs.items() if each.shape[:2] != labels.shape}
        tensors["the best score"] = dets[:, 0, 4]
        found = listed(outputs, self.layout) | {"spare": np.abs(dets[labels < 0]).sum()[None]}
        return Observation({"outputs": tensors}, {"results": found})

    def compare(
        self, step: str, expected: Tensors, actual: Tensors, sample: Tensors
    ) -> tuple[int, str | None]:
        if actual["spare"].any():
            return 0, "the rows with label -1 are not 0"
        total = 0
        for image in np.union1d(expected["images"], actual["images"]):
            ours, theirs = (
                {key: each[side["images"] == image] for key, each in side.items() if key != "spare"}
                for side in (expected, actual)
            )
            count, fault = compare_detections(ours, theirs, None, self.layout.selection, np.ones(2))
            if (fault := fault or _compare_matches(ours, theirs, count)) and not is_saturated(ours):
                return total, fault
            total += 0 if fault else count
        return total, None

    def meter(self) -> Meter:
        return ListedDetectionsMeter(self.layout)

    def better_inputs(self) -> str:
        return "Give --images with .npz files of pre-processed images in which it finds objects."


def _compare_matches(expected: Tensors, actual: Tensors, equal: int) -> str | None:
    scores = expected["scores"]
    # The scores of a flat image have no order.
    distinct = np.count_nonzero((np.abs(scores[:, None] - scores) <= _EQUAL_SCORES).sum(1) == 1)
    if equal < int(_MIN_MATCHED_SHARE * distinct):
        return f"only {equal} of the source's {len(scores)} detections are equal"
    rows, others = np.nonzero(expected["labels"][:, None] == actual["labels"])
    sides = ((expected, rows), (actual, others))
    same = error_ratios(*(side[key][at] for side, at in sides for key in ("boxes", "scores"))) <= 1
    rows, others = rows[same], others[same]
    for key in (key for key in expected if key.startswith(FURTHER) and rows.size):
        gaps = further_gaps(expected[key][rows], actual[key][others])
        # A region at a step of the pooling may rightly differ.
        if np.count_nonzero(gaps <= _FURTHER_GAP) < _MIN_MATCHED_SHARE * len(np.unique(rows)):
            return f"{key.removeprefix(FURTHER)} differs by {gaps.max():.0%} for equal detections"
    return None


def adapter(description: Mapping[str, Any], labels: Sequence[str], request: Request) -> Adapter:
    kind = DetectionsAdapter if description.get("detections") else PhotoAdapter
    return kind(description, labels, request)


class ListedDetectionsMeter:
    metric = "AP"
    labelled = False
    estimates = True
    all_or_nothing = False

    def __init__(self, layout: DetectionOutputs) -> None:
        self._layout = layout

    def label(self, item: Any, sample: Tensors) -> None:
        """There are no labels."""

    def guess(self, outputs: Tensors, feeds: Tensors, sample: Tensors | None) -> Objects | None:
        if is_saturated(listed(outputs, self._layout)):
            return None
        found = self._detections(outputs)
        return Objects(found.boxes, found.labels, probabilities_of(found.scores))

    def read(self, outputs: Tensors, feeds: Tensors, sample: Tensors | None) -> Tensors:
        return outputs

    def _detections(self, outputs: Tensors) -> Detections:
        found = _offset_by_image(listed(outputs, self._layout))
        return Detections(boxes=found["boxes"], scores=found["scores"], labels=found["labels"])

    def tally(self, truth: Objects | None, result: Tensors) -> Tally:
        found = self._detections(result)
        if truth is None:
            found = found.above(np.inf)
            truth = Objects(found.boxes, found.labels, found.scores)
        return average_precision.tally(truth, found, _IOU_THRESHOLDS, len(found))

    def scorer(self, tallies: Sequence[Tally]) -> Callable[[Array], float]:
        return average_precision.scorer(tallies, soft=True)

    def sensor(self, outputs: Tensors, feeds: Tensors) -> Callable[[Tensors], float]:
        before = listed(outputs, self._layout)
        return lambda others: self.distance(before, listed(others, self._layout))

    def distance(self, expected: Tensors, actual: Tensors) -> float:
        if is_saturated(expected):
            return 0
        threshold = self._layout.selection.score_threshold
        return unmatched_share(_offset_by_image(expected), _offset_by_image(actual), threshold)

    def unscored(self, expected: Tensors, actual: Tensors) -> dict[str, tuple[float, float, float]]:
        alike = iou_matrix(*(_offset_by_image(side)["boxes"] for side in (expected, actual)))
        alike *= expected["labels"][:, None] == actual["labels"]
        rows = np.flatnonzero(alike.max(1, initial=0) >= _MATCH_IOU)
        weights = expected["scores"][rows].astype(np.float64) ** 2 + 1e-12

        def measured(key: str) -> tuple[float, float, float]:
            if not rows.size:
                return np.nan, _FURTHER_LIMIT, 0.0
            gaps = further_gaps(expected[key][rows], actual[key][alike[rows].argmax(1)])
            return float(np.average(gaps, weights=weights)), _FURTHER_LIMIT, float(weights.max())

        further = (key for key in expected if key.startswith(FURTHER))
        return {key.removeprefix(FURTHER): measured(key) for key in further}


def _offset_by_image(found: Tensors) -> Tensors:
    return {**found, "boxes": found["boxes"] + _APART * found["images"][:, None]}
