"""What a pose model has lost, by COCO's object keypoint similarity (OKS).

Without labels, the true keypoints are taken to be scattered around the FP32 model's, as far as
they usually are. Both models are scored against that.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from graphport.plugin import Request, Tensors
from graphport_vision._budget.average_precision import Tally, match, pair_off
from graphport_vision._budget.detection import DetectionMeter
from graphport_vision._budget.maps import relative_change
from graphport_vision._image_model import Array
from graphport_vision._names import INPUT
from graphport_vision._pose import metrics
from graphport_vision._pose.description import KEYPOINT_SCORES, KEYPOINTS, Skeleton
from graphport_vision._pose.one_stage import OneStageAdapter
from graphport_vision._pose.result import Poses
from graphport_vision._pose.top_down import TopDownAdapter
from graphport_vision._preprocess import to_original
from graphport_vision._samples.listing import labelled_data

_LIMITS = np.linspace(0.5, 0.95, 10)
_USUAL_SIGMA = 0.06
#: The true keypoints' spread, in times OKS's own. It gives a mean OKS of 0.87.
_SCATTER = 0.38
_SURE_FROM = 0.3


@dataclass(frozen=True)
class _People:
    #: [N, K, 2], how much each keypoint counts [N, K], and the areas [N].
    points: Array
    weights: Array
    areas: Array
    #: The chance that each is real. None for labels.
    chances: Array | None = None
    #: [N, 4], of labels. A pose near one without keypoints is neither right nor wrong.
    boxes: Array | None = None


def _labelled(people: Sequence[metrics.Person], count: int) -> _People:
    points = np.reshape([person.points for person in people], (-1, count, 3))
    counting = np.array([person.counts for person in people], bool)
    areas, boxes = (np.array([getattr(p, name) for p in people]) for name in ("size", "box"))
    weights = (points[..., 2] > 0) & counting[:, None]
    return _People(points[..., :2], weights, areas, boxes=boxes.reshape(-1, 4))


def _guessed(poses: Poses, chances: Array) -> _People:
    areas = metrics.AREA_SHARE * (poses.boxes[:, 2:] - poses.boxes[:, :2]).prod(1)
    weights = (poses.keypoint_scores / _SURE_FROM).clip(0.01, 1) ** 2
    return _People(poses.keypoints, weights, areas, chances)


class _Similarity:
    def __init__(self, skeleton: Skeleton, count: int, labelled: bool) -> None:
        known = labelled or skeleton.sigmas
        sigmas = metrics.sigmas_of(skeleton) if known else np.full(count, _USUAL_SIGMA)
        self._spreads = 2 * sigmas[:, None]
        draws = _SCATTER * np.random.default_rng(0).standard_normal((32, count, 2))
        self._shifts = np.concatenate([draws, -draws])

    def matrix(self, points: Array, people: _People) -> Array:
        """OKS [poses, people]."""
        gaps, weights = points[:, None] - people.points, people.weights
        if people.boxes is not None:
            low, high = people.boxes[:, None, :2], people.boxes[:, None, 2:]
            outside = points[:, None] - points[:, None].clip(2 * low - high, 2 * high - low)
            blank = np.asarray(~weights.any(1, keepdims=True))
            gaps, weights = np.where(blank[..., None], outside, gaps), weights | blank
        return _mean(gaps / self._units(people.areas), weights)

    def expected_hits(self, points: Array, people: _People, columns: Sequence[int]) -> Array:
        """[poses, limits]: the chance that each pose is right about the guess that it is given."""
        gaps = (points - people.points[columns]) / self._units(people.areas[columns])
        alike = _mean(gaps[:, None] + self._shifts, people.weights[columns][:, None])
        return np.asarray((alike[..., None] >= _LIMITS).mean(1))

    def _units(self, areas: Array) -> Array:
        return np.asarray(np.sqrt(areas.clip(1e-9))[:, None, None] * self._spreads)


def _mean(gaps: Array, weights: Array) -> Array:
    alike = np.nan_to_num(np.exp(-(gaps.astype(np.float64) ** 2).sum(-1) / 2))
    return np.asarray((alike * weights).sum(-1) / weights.sum(-1))


class TopDownMeter:
    """COCO's AR, of the largest person in each image. The boxes are given, so none is wrong."""

    metric = "AR"
    estimates = True
    all_or_nothing = False

    def __init__(self, adapter: TopDownAdapter, request: Request) -> None:
        self._adapter, self._count = adapter, len(adapter.labels)
        given = labelled_data(request)
        self._annotated = metrics.Annotated(self._count, *given) if given else None
        self.labelled = bool(given)
        self._similarity = _Similarity(adapter.model.skeleton, self._count, self.labelled)

    def label(self, item: Any, sample: Tensors) -> _People:
        assert self._annotated
        person = metrics.largest(self._annotated.of(item, sample["original_size"].tolist()))
        assert person, "only images with one are used"
        return _labelled([person], self._count)

    def guess(self, outputs: Tensors, feeds: Tensors, sample: Tensors | None) -> _People:
        return _guessed(self.read(outputs, feeds, sample), np.ones(1))

    def read(self, outputs: Tensors, feeds: Tensors, sample: Tensors | None) -> Poses:
        if sample:
            first = {**sample, "boxes": sample["boxes"][:1], "scores": sample["scores"][:1]}
            return self._adapter.interpret(outputs, first)
        height, width = np.array(feeds[INPUT].shape[2:]) / self._adapter.model.warp.padding
        found, box = self._adapter.decoded(outputs), np.array([[0, 0, width, height]])
        return Poses(box, np.ones(1), found[KEYPOINTS], found[KEYPOINT_SCORES])

    def tally(self, truth: _People, result: Poses) -> float:
        if truth.chances is None:
            return float((self._similarity.matrix(result.keypoints, truth) >= _LIMITS).mean())
        return float(self._similarity.expected_hits(result.keypoints, truth, [0]).mean())

    def scorer(self, tallies: Sequence[float]) -> Callable[[Array], float]:
        return lambda times: 100 * float(np.average(tallies, weights=times))

    def sensor(self, outputs: Tensors, feeds: Tensors) -> Callable[[Tensors], float]:
        return relative_change(outputs, self._adapter.model.codec.maps)

    def distance(self, expected: Tensors, actual: Tensors) -> float:
        """One less OKS, with the keypoints' own extent for the person's size."""
        points = expected[KEYPOINTS]
        box = np.concatenate([points.min(1), points.max(1) + 1], 1)
        truth = _guessed(Poses(box, np.ones(1), points, expected[KEYPOINT_SCORES]), np.ones(1))
        alike = self._similarity.matrix(actual[KEYPOINTS], truth)
        return float((1 - alike).mean() * truth.weights.mean())

    def unscored(self, expected: Tensors, actual: Tensors) -> dict[str, tuple[float, float, float]]:
        return {}


class OneStageMeter(DetectionMeter):
    """COCO's keypoint AP."""

    def __init__(self, adapter: OneStageAdapter, request: Request) -> None:
        super().__init__(adapter, request)
        self._similarity = _Similarity(adapter.model.skeleton, len(adapter.labels), self.labelled)

    def _read_labels(self, folder: Path, annotations: Path) -> Any:
        return metrics.Annotated(len(self._adapter.labels), folder, annotations)

    def label(self, item: Any, sample: Tensors) -> _People:
        assert self._annotated
        people = self._annotated.of(item, sample["original_size"].tolist())
        return _labelled(people, len(self._adapter.labels))

    def guess(self, outputs: Tensors, feeds: Tensors, sample: Tensors | None) -> _People:
        _, found, chances = self._guesses(outputs, feeds)
        return _guessed(self._poses(found, sample), chances)

    def read(self, outputs: Tensors, feeds: Tensors, sample: Tensors | None) -> Poses:
        found = self._select(self._decode(outputs, feeds), outputs, feeds, self._model.selection)
        return self._poses(found, sample)

    def tally(self, truth: _People, result: Poses) -> tuple[Tally, bool]:
        points, scores = (each[: metrics.MOST_POSES] for each in (result.keypoints, result.scores))
        alike, shape = self._similarity.matrix(points, truth), (len(points), len(_LIMITS))
        hits, counted = np.zeros(shape), np.ones(shape, bool)
        weights = np.asarray(truth.weights.any(1) if truth.chances is None else truth.chances)
        if truth.chances is not None:
            rows, columns = pair_off(alike, weights)
            expected = self._similarity.expected_hits(points[rows], truth, columns)
            hits[rows] = weights[columns, None] * expected
        elif alike.size:
            hits, counted = match(alike, ~weights, _LIMITS)
        labels, objects = np.zeros(len(points), np.intp), np.zeros(len(weights), np.intp)
        return Tally(scores, labels, hits, counted, objects, weights), truth.chances is not None

    def unscored(self, expected: Tensors, actual: Tensors) -> dict[str, tuple[float, float, float]]:
        return {}

    def _poses(self, found: Tensors, sample: Tensors | None) -> Poses:
        points = to_original(found[KEYPOINTS], sample) if sample else found[KEYPOINTS]
        boxes = self._placed(found["boxes"], sample)
        return Poses(boxes, found["scores"], points, found[KEYPOINT_SCORES])
