"""COCO's AP by object keypoint similarity (OKS), for ``eval`` and for the accuracy budget.

Without labels, the true keypoints are taken to be scattered around the FP32 model's, as far as
they usually are. Both models are scored against that.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from graphport.plugin import Request, RequestError, Tensors
from graphport_vision._adapter import Predict
from graphport_vision._annotations import CocoImage, Entry, Id, locate_images, read_annotations
from graphport_vision._coco import CocoScore, keypoint_similarities
from graphport_vision._description import Array
from graphport_vision._detection.average_precision import Tally, greedy_pairs, match
from graphport_vision._detection.metrics import DetectionMeter
from graphport_vision._metrics import ClassScorers, ImageMeter, relative_change
from graphport_vision._names import INPUT
from graphport_vision._pose.description import KEYPOINT_SCORES, KEYPOINTS, Poses, Skeleton
from graphport_vision._pose.people import PersonFile

if TYPE_CHECKING:
    from graphport_vision._pose.task import OneStageAdapter, TopDownAdapter

#: COCO scores this many of an image's poses.
MAX_POSES = 20
#: Where annotations give no area, mmpose takes this share of the box.
AREA_SHARE = 0.53

_LIMITS = np.linspace(0.5, 0.95, 10)
_USUAL_SIGMA = 0.06
#: The true keypoints' spread, in times OKS's own. It gives a mean OKS of 0.87.
_SCATTER = 0.38
_CONFIDENT_SCORE = 0.3


class Person(Entry):
    image_id: Id
    bbox: tuple[float, float, float, float]
    keypoints: list[float]
    area: float | None = None
    iscrowd: bool = False

    @property
    def points(self) -> Array:
        """[K, 3]: x, y, and a flag that is 0 where the keypoint has no label."""
        return np.reshape(self.keypoints, (-1, 3))

    @property
    def box(self) -> Array:
        x, y, width, height = self.bbox
        return np.array([x, y, x + width, y + height], np.float32)

    @property
    def size(self) -> float:
        return AREA_SHARE * self.bbox[2] * self.bbox[3] if self.area is None else self.area

    @property
    def counts(self) -> bool:
        return not self.iscrowd and min(self.bbox[2:]) > 0 and bool(self.points[:, 2].any())


class _Dataset(Entry):
    images: list[CocoImage]
    annotations: list[Person]


class KeypointLabels:
    """The images of a folder that a COCO keypoints file names, with their people."""

    def __init__(self, keypoints: int, folder: Path, annotations: Path) -> None:
        self._file = annotations
        dataset = _read(annotations, keypoints)
        self._images = locate_images(dataset.images, folder, annotations)
        by_id: dict[str, list[Person]] = {image.id: [] for image in self._images.values()}
        for person in dataset.annotations:
            by_id.get(person.image_id, []).append(person)
        self.people = {path: by_id[image.id] for path, image in self._images.items()}
        if not any(person.counts for people in by_id.values() for person in people):
            raise RequestError(
                f"{annotations} has no labelled keypoint in these images.",
                "Give annotations that belong to the images.",
            )

    def of(self, path: Path, size: Sequence[int]) -> list[Person]:
        self._images[path].require_size(path, size, self._file)
        return self.people[path]


def largest(people: Sequence[Person]) -> Person | None:
    return max((each for each in people if each.counts), key=lambda p: p.size, default=None)


def largest_people(keypoints: int, folder: Path, annotations: Path) -> list[Path]:
    """The images that have people, each standing for its largest."""
    files: list[Path] = []
    for path, people in KeypointLabels(keypoints, folder, annotations).people.items():
        if person := largest(people):
            file = PersonFile(path)
            file.box = person.box
            files.append(file)
    return files


def sigmas_of(skeleton: Skeleton) -> Array:
    if not skeleton.sigmas:
        raise RequestError(
            "This model's data set gives no sigmas, so its keypoints have no OKS.",
            "Convert it with a config whose data set's metainfo has a sigma for each keypoint.",
        )
    return np.array(skeleton.sigmas)


def score_poses(
    predict: Predict,
    find: Callable[[Array, Array], Poses],
    skeleton: Skeleton,
    keypoints: int,
    folder: Path,
    annotations: Path,
) -> dict[str, float | int]:
    """In points, from 0 to 100. ``find`` gets an image and its annotated boxes."""
    sigmas, annotated = sigmas_of(skeleton), KeypointLabels(keypoints, folder, annotations)
    score = CocoScore(MAX_POSES)

    def add(poses: Poses, people: Sequence[Person]) -> None:
        truths = [
            {**dict(each), "keypoints": each.points, "area": each.size}
            | {"category_id": 0, "ignore": not each.counts}
            for each in people
        ]
        points = poses.keypoints.astype(np.float64)
        score.add(
            truths,
            np.zeros(len(points), int),
            poses.scores,
            np.ptp(points, axis=1).prod(1),
            lambda rows, objects: keypoint_similarities(sigmas, points[rows], objects),
        )

    counts = {"images": 0, "objects": 0}
    for path, pixels in predict.each_image(list(annotated.people)):
        people = annotated.of(path, pixels.shape[:2])
        boxes = [person.box for person in people if person.counts]
        add(find(pixels, np.array(boxes)), people)
        counts["images"] += 1
        counts["objects"] += len(boxes)
    return {**score.figures(), **counts}


def _read(path: Path, keypoints: int) -> _Dataset:
    fix = "Give one like person_keypoints_val2017.json."
    dataset = read_annotations(_Dataset, path, "a COCO keypoints file", fix)
    for person in dataset.annotations:
        if len(person.keypoints) != 3 * keypoints:
            raise RequestError(
                f"{path} has an object with {len(person.keypoints) / 3:g} keypoints, "
                f"and the model has {keypoints}.",
                "Give annotations with x, y and a flag for each line of the bundle's labels.txt.",
            )
    return dataset


@dataclass(frozen=True)
class _People:
    #: [N, K, 2], how much each keypoint counts [N, K], and the areas [N].
    points: Array
    weights: Array
    areas: Array
    #: The chance that each is real. None for labels.
    probabilities: Array | None = None
    #: [N, 4], of labels. A pose near one without keypoints is neither right nor wrong.
    boxes: Array | None = None


def _labelled(people: Sequence[Person], count: int) -> _People:
    points = np.reshape([person.points for person in people], (-1, count, 3))
    counting = np.array([person.counts for person in people], bool)
    areas, boxes = (np.array([getattr(p, name) for p in people]) for name in ("size", "box"))
    weights = (points[..., 2] > 0) & counting[:, None]
    return _People(points[..., :2], weights, areas, boxes=boxes.reshape(-1, 4))


def _pseudo_labels(poses: Poses, probabilities: Array) -> _People:
    areas = AREA_SHARE * (poses.boxes[:, 2:] - poses.boxes[:, :2]).prod(1)
    weights = (poses.keypoint_scores / _CONFIDENT_SCORE).clip(0.01, 1) ** 2
    return _People(poses.keypoints, weights, areas, probabilities)


class _Similarity:
    def __init__(self, skeleton: Skeleton, count: int, labelled: bool) -> None:
        known = labelled or skeleton.sigmas
        sigmas = sigmas_of(skeleton) if known else np.full(count, _USUAL_SIGMA)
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


class TopDownMeter(ImageMeter["TopDownAdapter"]):
    """COCO's AR, of the largest person in each image. The boxes are given, so none is wrong."""

    metric = "AR"

    def __init__(self, adapter: TopDownAdapter, request: Request) -> None:
        self._count = len(adapter.labels)
        super().__init__(adapter, request)
        self._similarity = _Similarity(adapter.model.skeleton, self._count, self.labelled)

    def read_labels(self, folder: Path, annotations: Path) -> Any:
        return KeypointLabels(self._count, folder, annotations)

    def label(self, item: Any, sample: Tensors) -> _People:
        person = largest(self._truths.of(item, sample["original_size"].tolist()))
        assert person, "only images with one are used"
        return _labelled([person], self._count)

    def guess(self, outputs: Tensors, feeds: Tensors, sample: Tensors | None) -> _People:
        return _pseudo_labels(self.read(outputs, feeds, sample), np.ones(1))

    def read(self, outputs: Tensors, feeds: Tensors, sample: Tensors | None) -> Poses:
        if sample:
            first = {**sample, "boxes": sample["boxes"][:1], "scores": sample["scores"][:1]}
            return self._adapter.interpret(outputs, first)
        height, width = np.array(feeds[INPUT].shape[2:]) / self._adapter.model.warp.padding
        found, box = self._adapter.decoded(outputs), np.array([[0, 0, width, height]])
        return Poses(box, np.ones(1), found[KEYPOINTS], found[KEYPOINT_SCORES])

    def tally(self, truth: _People, result: Poses) -> float:
        if truth.probabilities is None:
            return float((self._similarity.matrix(result.keypoints, truth) >= _LIMITS).mean())
        return float(self._similarity.expected_hits(result.keypoints, truth, [0]).mean())

    def sensor(self, outputs: Tensors, feeds: Tensors) -> Callable[[Tensors], float]:
        return relative_change(outputs, self._adapter.model.codec.maps)

    def distance(self, expected: Tensors, actual: Tensors) -> float:
        """One less OKS, with the keypoints' own extent for the person's size."""
        points = expected[KEYPOINTS]
        box = np.concatenate([points.min(1), points.max(1) + 1], 1)
        truth = _pseudo_labels(
            Poses(box, np.ones(1), points, expected[KEYPOINT_SCORES]), np.ones(1)
        )
        alike = self._similarity.matrix(actual[KEYPOINTS], truth)
        return float((1 - alike).mean() * truth.weights.mean())


class OneStageMeter(DetectionMeter):
    """COCO's keypoint AP."""

    def __init__(self, adapter: OneStageAdapter, request: Request) -> None:
        super().__init__(adapter, request)
        self._similarity = _Similarity(adapter.model.skeleton, len(adapter.labels), self.labelled)

    def read_labels(self, folder: Path, annotations: Path) -> Any:
        return KeypointLabels(len(self._adapter.labels), folder, annotations)

    def class_scorers(self, truths: Sequence[Any], tallies: Sequence[Any]) -> ClassScorers:
        return {}  # its labels name keypoints

    def label(self, item: Any, sample: Tensors) -> _People:
        people = self._truths.of(item, sample["original_size"].tolist())
        return _labelled(people, len(self._adapter.labels))

    def guess(self, outputs: Tensors, feeds: Tensors, sample: Tensors | None) -> _People:
        _, found, probabilities = self._pseudo_labels(outputs, feeds)
        return _pseudo_labels(self._poses(found, sample), probabilities)

    def read(self, outputs: Tensors, feeds: Tensors, sample: Tensors | None) -> Poses:
        found = self._select(self._decode(outputs, feeds), outputs, feeds, self._model.selection)
        return self._poses(found, sample)

    def tally(self, truth: _People, result: Poses) -> tuple[Tally, bool]:
        points, scores = (each[:MAX_POSES] for each in (result.keypoints, result.scores))
        alike, shape = self._similarity.matrix(points, truth), (len(points), len(_LIMITS))
        hits, counted = np.zeros(shape), np.ones(shape, bool)
        weights = np.asarray(
            truth.weights.any(1) if truth.probabilities is None else truth.probabilities
        )
        if truth.probabilities is not None:
            rows, columns = greedy_pairs(alike, weights)
            expected = self._similarity.expected_hits(points[rows], truth, columns)
            hits[rows] = weights[columns, None] * expected
        elif alike.size:
            hits, counted = match(alike, ~weights, _LIMITS)
        labels, objects = np.zeros(len(points), np.intp), np.zeros(len(weights), np.intp)
        return Tally(
            scores, labels, hits, counted, objects, weights
        ), truth.probabilities is not None

    def unscored(self, expected: Tensors, actual: Tensors) -> dict[str, tuple[float, float, float]]:
        return {}

    def _poses(self, found: Tensors, sample: Tensors | None) -> Poses:
        found = self._adapter.in_original(found, sample) if sample else found
        return Poses(found["boxes"], found["scores"], found[KEYPOINTS], found[KEYPOINT_SCORES])
