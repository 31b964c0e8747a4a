"""What a detector has lost, in AP.

Without labels, each box of the FP32 model stands for an object that is real with a chance that
follows its score, and whose true sides are scattered around it. Both models are scored against
that, so a weak box that comes or goes costs as little as it would with labels.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from graphport.plugin import Request, Tensors, note
from graphport_onnx import Selection
from graphport_vision._budget import average_precision
from graphport_vision._budget.average_precision import Objects, Tally, overlaps
from graphport_vision._budget.extras import compare_extras
from graphport_vision._budget.maps import relative_change
from graphport_vision._detection.decode import decode
from graphport_vision._detection.metrics import Annotated, detection_limit
from graphport_vision._detection.result import Detections
from graphport_vision._detection.select import select, settled
from graphport_vision._detection.task import DetectionAdapter
from graphport_vision._host_ops import HostOps
from graphport_vision._image_model import Array
from graphport_vision._names import INPUT, ROW_SCORES
from graphport_vision._samples.listing import labelled_data

#: The estimate scores boxes from the first up, against guesses from the second up.
_SCORED_FROM, _GUESSED_FROM = 0.05, 0.025
_MOST_GUESSES = 1000
#: The odds that a box is real are its score's odds to this power.
_SHARPNESS = 3
_ONE_WEAK_BOX = 0.25
#: Candidates that overlap a box this much have a say in where it lies.
_VOTERS_OVERLAP, _MOST_VOTERS = 0.75, 2000


class DetectionMeter:
    estimates = True
    all_or_nothing = False

    def __init__(self, adapter: DetectionAdapter, request: Request) -> None:
        self._model = model = adapter.model
        self.metric: str = model.metric
        self._limits = np.linspace(0.5, 0.95, 10)[: 1 if model.metric == "AP50" else None]
        given = labelled_data(request)
        self._adapter = adapter
        self._annotated = self._read_labels(*given) if given else None
        self.labelled = bool(given)
        if model.prompts and request.given:
            note("The accuracy budget is measured with the default texts, and with no others.")

    def _read_labels(self, folder: Path, annotations: Path) -> Any:
        return Annotated(self._adapter.labels, folder, annotations)

    def label(self, item: Any, sample: Tensors) -> Any:
        assert self._annotated is not None
        truths = self._annotated.objects(item, sample["original_size"].tolist())
        boxes = np.array([truth["bbox"] for truth in truths]).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        labels = np.array([truth["category_id"] for truth in truths], np.intp)
        return Objects(boxes, labels, crowds=np.array([t["iscrowd"] for t in truths], bool))

    def guess(self, outputs: Tensors, feeds: Tensors, sample: Tensors | None) -> Any:
        decoded, found, chances = self._guesses(outputs, feeds)
        boxes = found["boxes"] if self._model.decoding.rotation else _voted(found, decoded)
        return Objects(self._placed(boxes, sample), found["labels"], chances)

    def _guesses(self, outputs: Tensors, feeds: Tensors) -> tuple[Tensors, Tensors, Array]:
        """The candidates, the detections down to a low score, and the chance that each is real."""
        decoded = self._decode(outputs, feeds)
        changes = {"score_threshold": _GUESSED_FROM, "max_detections": _MOST_GUESSES}
        rule = self._model.selection.model_copy(update=changes)
        found = self._select(decoded, outputs, feeds, rule)
        return decoded, found, chances_of(found["scores"])

    def read(self, outputs: Tensors, feeds: Tensors, sample: Tensors | None) -> Any:
        rule = self._model.selection
        if sample is None and rule.score_threshold < _SCORED_FROM:  # only an estimate will follow
            rule = rule.model_copy(update={"score_threshold": _SCORED_FROM})
        found = self._select(self._decode(outputs, feeds), outputs, feeds, rule)
        boxes = self._placed(found["boxes"], sample)
        return Detections(boxes=boxes, scores=found["scores"], labels=found["labels"])

    def tally(self, truth: Any, result: Any) -> tuple[Tally, bool]:
        soft = truth.chances is not None
        found = replace(result, masks=None).above(_SCORED_FROM if soft else -np.inf)
        return average_precision.tally(
            truth, found, self._limits, detection_limit(self._model)
        ), soft

    def scorer(self, tallies: Sequence[tuple[Tally, bool]]) -> Callable[[Array], float]:
        return average_precision.scorer([tally for tally, _ in tallies], soft=tallies[0][1])

    def sensor(self, outputs: Tensors, feeds: Tensors) -> Callable[[Tensors], float]:
        """The squared change of each score, and of each box's sides as far as it is an object."""
        rows = self._model.decoding.rows
        if rows and ROW_SCORES not in rows.steady:
            return partial(_change_in_any_order, rows.steady, outputs)
        before = self._decode(outputs, feeds)
        boxes, scores = before["boxes"][0], before["scores"][0]
        rotated = self._model.decoding.rotation
        sides = np.maximum(boxes[:, 2:4] - (0 if rotated else boxes[:, :2]), 1)
        sizes = np.hstack([sides, sides, np.ones((len(boxes), 1))])[:, : boxes.shape[1]]
        weights = scores.max(1) ** 2

        def sense(others: Tensors) -> float:
            after = self._decode(others, feeds)
            moved = (np.minimum(np.abs(after["boxes"][0] - boxes) / sizes, 1) ** 2).sum(1)
            return float(((after["scores"][0] - scores) ** 2).sum() + weights @ moved)

        return sense

    def distance(self, expected: Tensors, actual: Tensors) -> float:
        return unmatched_share(expected, actual, self._model.selection.score_threshold)

    def unscored(self, expected: Tensors, actual: Tensors) -> dict[str, tuple[float, float, float]]:
        return compare_extras(expected, actual)

    def _decode(self, outputs: Tensors, feeds: Tensors) -> Tensors:
        corner = np.array(feeds[INPUT].shape[:1:-1] * 2, np.float32)
        with np.errstate(all="ignore"):  # a bad candidate may give anything
            return decode(HostOps(), outputs, self._model.decoding, corner)

    def _select(
        self, decoded: Tensors, outputs: Tensors, feeds: Tensors, rule: Selection
    ) -> Tensors:
        if self._model.decoding.settled:
            return settled(decoded, outputs, rule)
        size = feeds[INPUT].shape[2], feeds[INPUT].shape[3]
        return select(decoded, self._model.decoding, rule, size)

    def _placed(self, boxes: Array, sample: Tensors | None) -> Array:
        return self._adapter.in_original({"boxes": boxes}, sample)["boxes"] if sample else boxes


def chances_of(scores: Array) -> Array:
    odds = scores.astype(np.float64).clip(0, 1)
    return np.asarray(odds**_SHARPNESS / (odds**_SHARPNESS + (1 - odds) ** _SHARPNESS))


def unmatched_share(expected: Tensors, actual: Tensors, threshold: float) -> float:
    """The share of the scores, above the threshold, that the other side has no box for."""
    floor = max(threshold, _SCORED_FROM)
    first, second = ((side["scores"] - floor).clip(0) ** 2 for side in (expected, actual))
    alike = overlaps(expected["boxes"], actual["boxes"])
    alike *= expected["labels"][:, None] == actual["labels"]
    # A box with no area does not even overlap itself.
    first = first * (overlaps(expected["boxes"], expected["boxes"]).diagonal() > 0)
    second = second * (overlaps(actual["boxes"], actual["boxes"]).diagonal() > 0)
    shared = alike * np.minimum(first[:, None], second)
    found = shared.max(1, initial=0).sum() + shared.max(0, initial=0).sum()
    total = first.sum() + second.sum()
    return float((total - found) / (total + _ONE_WEAK_BOX))


def _change_in_any_order(steady: Sequence[str], before: Tensors, after: Tensors) -> float:
    """For rows that do not line up: the change of what comes before them, and of sorted scores."""
    ours, theirs = (np.sort(side[ROW_SCORES][0], 0) for side in (before, after))
    return relative_change(before, steady)(after) + float(((ours - theirs) ** 2).sum())


def _voted(found: Tensors, decoded: Tensors) -> Array:
    """The mean of the candidates around each box. Which of them wins in NMS is mostly chance."""
    best = decoded["scores"][0].max(1)
    voters = np.argsort(-best)[: min(np.count_nonzero(best > _GUESSED_FROM), _MOST_VOTERS)]
    boxes, scores = decoded["boxes"][0, voters], decoded["scores"][0, voters]
    say = (overlaps(found["boxes"], boxes) > _VOTERS_OVERLAP) * scores[:, found["labels"]].T ** 2
    total = say.sum(1, keepdims=True)
    return np.where(total > 0, say @ boxes / np.maximum(total, 1e-30), found["boxes"])


meter = DetectionMeter
