"""COCO's AP, for ``eval`` and for the accuracy budget."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import field_validator

from graphport.plugin import Request, RequestError, Tensors, note
from graphport_onnx import Selection
from graphport_vision._adapter import Predict
from graphport_vision._annotations import (
    Category,
    CocoImage,
    Entry,
    Id,
    locate_images,
    match_categories,
    read_annotations,
)
from graphport_vision._coco import CocoScore, box_ious, mask_ious
from graphport_vision._description import Array
from graphport_vision._detection import average_precision
from graphport_vision._detection.average_precision import Objects, Tally
from graphport_vision._detection.boxes import box_iou, iou_matrix
from graphport_vision._detection.decode import decode
from graphport_vision._detection.description import Detections, Detector
from graphport_vision._detection.label_files import LabelFiles, has_a_file_each
from graphport_vision._detection.nms import builtin_nms_detections, select
from graphport_vision._host_ops import HostOps
from graphport_vision._metrics import ClassScorers, ImageMeter, relative_change
from graphport_vision._names import INPUT, MASKS, ROW_SCORES

if TYPE_CHECKING:
    from graphport_vision._detection.task import DetectionAdapter

_COCO_LIMIT = 100
# Published figures are made with a threshold this low or lower.
_USUAL_THRESHOLD = 0.05

#: The estimate scores boxes from the first up, against guesses from the second up.
_SCORE_THRESHOLD, _PSEUDO_LABEL_THRESHOLD = 0.05, 0.025
_MAX_PSEUDO_LABELS = 1000
#: The odds that a box is real are its score's odds to this power.
_SHARPNESS = 3
_ONE_WEAK_BOX = 0.25
#: Candidates that overlap a box this much have a say in where it lies.
_VOTER_IOU, _MAX_VOTERS = 0.75, 2000
#: YOLOv5's scores are chances as they stand, and its priors of many shapes all find each object.
_YOLOV5_SHARPNESS, _YOLOV5_VOTER_IOU = 1, 0.5

_MATCH_IOU, _COMPARED = 0.7, 10
#: A keypoint's mean shift as a share of its box's longer side, and a mask's 1 - IoU.
_LIMITS = {"keypoints": 0.05, MASKS: 0.25}


class _Annotation(Entry):
    image_id: Id
    category_id: Id
    bbox: tuple[float, float, float, float]
    area: float | None = None
    iscrowd: bool = False
    #: Polygons, or run lengths.
    segmentation: list[list[float]] | dict[str, Any] | None = None

    @field_validator("segmentation", mode="wrap")
    @classmethod
    def _stays_packed(cls, value: Any, validate: Callable[[Any], Any]) -> Any:
        packed = isinstance(value, list) and all(isinstance(each, array) for each in value)
        return value if packed else validate(value)


class _Dataset(Entry):
    images: list[CocoImage]
    annotations: list[_Annotation]
    categories: list[Category]


class CocoLabels:
    """The images of a folder that a COCO file names, with their objects of the model's classes."""

    def __init__(
        self, labels: Sequence[str], folder: Path, annotations: Path, *, masks: bool = False
    ) -> None:
        self._file = annotations
        fix = "It needs the lists images, annotations and categories."
        dataset = read_annotations(
            _Dataset, annotations, "a COCO annotation file", fix, masks=masks
        )
        used = (each.category_id for each in dataset.annotations)
        label_of = match_categories(dataset.categories, used, labels, annotations)
        self.images = locate_images(dataset.images, folder, annotations)
        self._objects: dict[str, list[dict[str, Any]]] = {i.id: [] for i in self.images.values()}
        for each in dataset.annotations:
            if each.image_id in self._objects and each.category_id in label_of:
                self._objects[each.image_id].append(
                    {
                        "category_id": label_of[each.category_id],
                        "bbox": list(each.bbox),
                        "area": each.bbox[2] * each.bbox[3] if each.area is None else each.area,
                        "iscrowd": int(each.iscrowd),
                        "segmentation": each.segmentation,
                    }
                )
        if all(truth["iscrowd"] for truths in self._objects.values() for truth in truths):
            raise RequestError(
                f"{annotations} has no object of the model's classes in these images.",
                "Give annotations that belong to the images.",
            )

    @property
    def has_masks(self) -> bool:
        return all(truth["segmentation"] for truths in self._objects.values() for truth in truths)

    def objects(self, path: Path, size: Sequence[int]) -> list[dict[str, Any]]:
        image = self.images[path]
        image.require_size(path, size, self._file)
        return self._objects[image.id]


def read_boxes(
    model: Detector, labels: Sequence[str], folder: Path, annotations: Path, *, masks: bool = False
) -> CocoLabels | LabelFiles:
    if has_a_file_each(annotations):
        return LabelFiles(labels, folder, annotations, upright=model.preprocess.exif_orientation)
    return CocoLabels(labels, folder, annotations, masks=masks)


def detection_limit(model: Detector) -> int:
    """Crowds of faces run to several hundred, so COCO's limit would cap their recall."""
    return (
        max(model.selection.max_detections, _COCO_LIMIT) if model.metric == "AP50" else _COCO_LIMIT
    )


def score_detector(
    predict: Predict,
    model: Detector,
    labels: Sequence[str],
    folder: Path,
    annotations: Path,
) -> dict[str, float | int]:
    """AP in points, from 0 to 100."""
    annotated = read_boxes(model, labels, folder, annotations, masks=bool(model.decoding.masks))
    if model.selection.score_threshold > _USUAL_THRESHOLD:
        note(
            f"This bundle drops scores below {model.selection.score_threshold}, "
            "which lowers its AP. "
            "To compare with published figures, convert it with a --score-threshold such as 0.02."
        )

    with_masks = bool(model.decoding.masks) and annotated.has_masks
    if model.decoding.masks and not with_masks:
        note(f"Not every object of {annotations} has a segmentation, so only boxes are scored.")
    of_boxes, of_masks = CocoScore(detection_limit(model)), CocoScore(detection_limit(model))

    def add(found: Any, size: Sequence[int], truths: Sequence[dict[str, Any]]) -> None:
        boxes = found.boxes.astype(np.float64)
        boxes[:, 2:] -= boxes[:, :2]
        image = truths, found.labels, found.scores, boxes[:, 2:].prod(1)
        of_boxes.add(*image, lambda rows, objects: box_ious(boxes[rows], objects))
        if with_masks:
            of_masks.add(
                *image,
                lambda rows, objects: mask_ious((found.masks[r] for r in rows), size, objects),
            )

    counts = {"images": 0, "objects": 0}
    for path, pixels in predict.each_image(list(annotated.images)):
        truths = annotated.objects(path, pixels.shape[:2])
        add(predict(pixels), pixels.shape[:2], truths)
        counts["images"] += 1
        counts["objects"] += len(truths)
    figures = {
        prefix + name: value
        for prefix, score in [("", of_boxes), *[("mask ", of_masks)] * with_masks]
        for name, value in score.figures().items()
        if name != "AR"
    }
    return {model.metric: figures[model.metric], **figures, **counts}


class DetectionMeter(ImageMeter["DetectionAdapter"]):
    """Measures what a detector has lost, in AP.

    Without labels, each box of the FP32 model stands for an object that is real with a chance that
    follows its score, and whose true sides are scattered around it. Both models are scored against
    that, so a weak box that comes or goes costs as little as it would with labels.
    """

    def __init__(self, adapter: DetectionAdapter, request: Request) -> None:
        super().__init__(adapter, request)
        self._model = model = adapter.model
        self.metric: str = model.metric
        self._limits = np.linspace(0.5, 0.95, 10)[: 1 if model.metric == "AP50" else None]
        yolov5 = model.decoding.coder == "yolov5"
        self._sharpness = _YOLOV5_SHARPNESS if yolov5 else _SHARPNESS
        self._voter_iou = _YOLOV5_VOTER_IOU if yolov5 else _VOTER_IOU
        if model.prompts and request.given:
            note("The accuracy budget is measured with the default texts, and with no others.")

    def read_labels(self, folder: Path, annotations: Path) -> Any:
        return read_boxes(self._adapter.model, self._adapter.labels, folder, annotations)

    def label(self, item: Any, sample: Tensors) -> Any:
        truths = self._truths.objects(item, sample["original_size"].tolist())
        boxes = np.array([truth["bbox"] for truth in truths]).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        labels = np.array([truth["category_id"] for truth in truths], np.intp)
        return Objects(boxes, labels, crowds=np.array([t["iscrowd"] for t in truths], bool))

    def guess(self, outputs: Tensors, feeds: Tensors, sample: Tensors | None) -> Any:
        decoded, found, probabilities = self._pseudo_labels(outputs, feeds)
        rotated = self._model.decoding.rotation
        boxes = found["boxes"] if rotated else _voted(found, decoded, self._voter_iou)
        return Objects(self._placed(boxes, sample), found["labels"], probabilities)

    def _pseudo_labels(self, outputs: Tensors, feeds: Tensors) -> tuple[Tensors, Tensors, Array]:
        """The candidates, the detections down to a low score, and the chance that each is real."""
        decoded = self._decode(outputs, feeds)
        changes = {"score_threshold": _PSEUDO_LABEL_THRESHOLD, "max_detections": _MAX_PSEUDO_LABELS}
        rule = self._model.selection.model_copy(update=changes)
        found = self._select(decoded, outputs, feeds, rule)
        return decoded, found, probabilities_of(found["scores"], self._sharpness)

    def read(self, outputs: Tensors, feeds: Tensors, sample: Tensors | None) -> Any:
        rule = self._model.selection
        if (
            sample is None and rule.score_threshold < _SCORE_THRESHOLD
        ):  # only an estimate will follow
            rule = rule.model_copy(update={"score_threshold": _SCORE_THRESHOLD})
        found = self._select(self._decode(outputs, feeds), outputs, feeds, rule)
        boxes = self._placed(found["boxes"], sample)
        return Detections(boxes=boxes, scores=found["scores"], labels=found["labels"])

    def tally(self, truth: Any, result: Any) -> tuple[Tally, bool]:
        soft = truth.probabilities is not None
        found = replace(result, masks=None).above(_SCORE_THRESHOLD if soft else -np.inf)
        return average_precision.tally(
            truth, found, self._limits, detection_limit(self._model)
        ), soft

    def scorer(self, tallies: Sequence[tuple[Tally, bool]]) -> Callable[[Array], float]:
        return average_precision.scorer([tally for tally, _ in tallies], soft=tallies[0][1])

    def class_scorers(self, truths: Sequence[Any], tallies: Sequence[Any]) -> ClassScorers:
        found = {}
        for label in {label for each, _ in tallies for label in each.object_labels.tolist()}:
            own = [average_precision.of_class(each, label) for each, _ in tallies]
            # A class that only weak pseudo-labels have is probably not there.
            if telling := sum(each.object_weights.sum() > 0.5 for each in own):
                found[label] = average_precision.scorer(own, soft=tallies[0][1]), int(telling)
        return found

    def sensor(self, outputs: Tensors, feeds: Tensors) -> Callable[[Tensors], float]:
        """The squared change of each score, and of each box's sides as far as it is an object."""
        rows = self._model.decoding.rows
        if rows and ROW_SCORES not in rows.steady:
            return partial(_unordered_change, rows.steady, outputs)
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

    def beyond_metric(self, old: Any, new: Any) -> dict[str, tuple[float, float, float]]:
        def best(found: Detections) -> dict[str, Any]:
            parts = {"boxes": found.boxes, "labels": found.labels, "scores": found.scores}
            if len(found) and found.keypoints is not None:
                parts["keypoints"] = found.keypoints[:_COMPARED]
            if len(found) and found.masks is not None:
                parts[MASKS] = np.array([found.masks[n] for n in range(len(found))[:_COMPARED]])
            return parts

        if not isinstance(old, Detections):
            return {}
        ours, theirs = best(old), best(new)
        return compare_extras({k: v for k, v in ours.items() if k in theirs}, theirs)

    def _decode(self, outputs: Tensors, feeds: Tensors) -> Tensors:
        corner = np.array(feeds[INPUT].shape[:1:-1] * 2, np.float32)
        with np.errstate(all="ignore"):  # a bad candidate may give anything
            return decode(HostOps(), outputs, self._model.decoding, corner)

    def _select(
        self, decoded: Tensors, outputs: Tensors, feeds: Tensors, rule: Selection
    ) -> Tensors:
        if self._model.decoding.has_builtin_nms:
            return builtin_nms_detections(decoded, outputs, rule)
        size = feeds[INPUT].shape[2], feeds[INPUT].shape[3]
        return select(decoded, self._model.decoding, rule, size)

    def _placed(self, boxes: Array, sample: Tensors | None) -> Array:
        return self._adapter.in_original({"boxes": boxes}, sample)["boxes"] if sample else boxes


def probabilities_of(scores: Array, sharpness: float = _SHARPNESS) -> Array:
    odds = scores.astype(np.float64).clip(0, 1)
    return np.asarray(odds**sharpness / (odds**sharpness + (1 - odds) ** sharpness))


def unmatched_share(expected: Tensors, actual: Tensors, threshold: float) -> float:
    """The share of the scores, above the threshold, that the other side has no box for."""
    floor = max(threshold, _SCORE_THRESHOLD)
    first, second = ((side["scores"] - floor).clip(0) ** 2 for side in (expected, actual))
    alike = iou_matrix(expected["boxes"], actual["boxes"])
    alike *= expected["labels"][:, None] == actual["labels"]
    # A box with no area does not even overlap itself.
    first = first * (iou_matrix(expected["boxes"], expected["boxes"]).diagonal() > 0)
    second = second * (iou_matrix(actual["boxes"], actual["boxes"]).diagonal() > 0)
    shared = alike * np.minimum(first[:, None], second)
    found = shared.max(1, initial=0).sum() + shared.max(0, initial=0).sum()
    total = first.sum() + second.sum()
    return float((total - found) / (total + _ONE_WEAK_BOX))


def _unordered_change(steady: Sequence[str], before: Tensors, after: Tensors) -> float:
    """For rows that do not line up: the change of what comes before them, and of sorted scores."""
    ours, theirs = (np.sort(side[ROW_SCORES][0], 0) for side in (before, after))
    return relative_change(before, steady)(after) + float(((ours - theirs) ** 2).sum())


def _voted(found: Tensors, decoded: Tensors, least_iou: float) -> Array:
    """The mean of the candidates around each box. Which of them wins in NMS is mostly chance."""
    best = decoded["scores"][0].max(1)
    voters = np.argsort(-best)[: min(np.count_nonzero(best > _PSEUDO_LABEL_THRESHOLD), _MAX_VOTERS)]
    boxes, scores = decoded["boxes"][0, voters], decoded["scores"][0, voters]
    with np.errstate(all="ignore"):  # in float32, which is exact enough and far quicker
        near = box_iou(found["boxes"][:, None], boxes) > least_iou
    votes = near * (scores**2).T[found["labels"]]
    total = votes.sum(1, keepdims=True)
    return np.where(total > 0, votes @ boxes / np.maximum(total, 1e-30), found["boxes"])


def compare_extras(expected: Tensors, actual: Tensors) -> dict[str, tuple[float, float, float]]:
    """Keypoints and masks, which AP does not see: those of the same objects on both sides."""
    found = {}
    for name in _LIMITS.keys() & expected.keys():
        # Only the best detections' masks are kept.
        ours, theirs = len(expected[name]), len(actual[name])
        alike = iou_matrix(expected["boxes"][:ours], actual["boxes"][:theirs])
        alike *= expected["labels"][:ours, None] == actual["labels"][:theirs]
        rows = np.flatnonzero(alike.max(1, initial=0) >= _MATCH_IOU)
        if not rows.size:
            found[name] = np.nan, _LIMITS[name], 0.0
            continue
        wanted, given = expected[name][rows], actual[name][alike[rows].argmax(1)]
        if name == MASKS:
            gaps = (wanted ^ given).sum((1, 2)) / np.maximum((wanted | given).sum((1, 2)), 1)
        else:
            sides = expected["boxes"][rows, 2:] - expected["boxes"][rows, :2]
            gaps = np.linalg.norm(given - wanted, axis=2).mean(1) / np.maximum(sides.max(1), 1)
        weights = expected["scores"][rows].astype(np.float64) ** 2 + 1e-12
        found[name] = float(np.average(gaps, weights=weights)), _LIMITS[name], float(weights.max())
    return found
