"""Planning, running and verifying top-down and one-stage pose models."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from graphport.plugin import (
    Adapter,
    Capabilities,
    Case,
    Extent,
    Model,
    NetworkReference,
    Observation,
    Plan,
    Request,
    RequestError,
    Tensors,
    ValidationSet,
)
from graphport_vision import _snippets as snippets
from graphport_vision._adapter import ImageAdapter, Predict
from graphport_vision._description import Array, leeway_of
from graphport_vision._detection import plan as detection
from graphport_vision._detection.compare import SCORE_TOLERANCE, error_ratios
from graphport_vision._detection.description import Detections
from graphport_vision._detection.rows import RowsAdapter
from graphport_vision._detection.task import DetectionAdapter
from graphport_vision._drawing import Pen, colour_of
from graphport_vision._files import labelled_data
from graphport_vision._images import read_image
from graphport_vision._names import INPUT
from graphport_vision._plan import plan_images
from graphport_vision._pose import BoxOptions, DetectorOptions, people
from graphport_vision._pose.decode import HostPeaks, compare_keypoints, decode, tie_tolerances
from graphport_vision._pose.description import (
    KEYPOINT_SCORES,
    KEYPOINTS,
    OneStagePose,
    Poses,
    Skeleton,
    TopDownPose,
)
from graphport_vision._pose.metrics import largest_people, score_poses
from graphport_vision._pose.people import crop, fit, whole
from graphport_vision._preprocess import to_original

#: As shares of the image: whole, tall, wide, and over two of its borders.
_CHECKED_BOXES = (
    (0, 0, 1, 1),
    (0.31, 0.07, 0.58, 0.93),
    (0.13, 0.41, 0.89, 0.67),
    (0.55, -0.1, 1.07, 0.6),
)
#: mmpose ranks a pose by its box's score times the mean of its keypoints' scores above this.
_MIN_RANKED_SCORE = 0.2

# A keypoint may differ by this many input pixels, plus this share of its box's size.
_PIXEL_TOLERANCE, _SIZE_SHARE = 0.05, 1e-3

_MIN_DRAWN_SCORE = 0.3


def plan_top_down(
    model: Model, request: Request, batch: Extent | None, capabilities: Capabilities
) -> Plan:
    if request.given.get("outputs") == "decoded":
        raise RequestError(
            "A top-down pose model has no step between its maps and its keypoints.",
            "Use --outputs final for the keypoints, or --outputs raw for the maps.",
        )
    planned = plan_images(
        TopDownPose.model_validate(model.description), request, batch, capabilities
    )
    meaning = "a box in each, cut out as description.warp says, and then normalised"
    return replace(planned, inputs=(planned.inputs[0].model_copy(update={"meaning": meaning}),))


class TopDownAdapter(ImageAdapter[TopDownPose]):
    """A sample feeds one box, and names the image's others. ``interpret`` has those run."""

    described = TopDownPose

    def __init__(
        self, description: Mapping[str, Any], labels: Sequence[str], request: Request
    ) -> None:
        super().__init__(description, labels, request)
        self._find = people.finder(request)

    def use_model(self, run: Callable[[Sequence[Tensors]], Sequence[Tensors]]) -> None:
        self._run = run

    def with_options(self, request: Request) -> Adapter:
        if others := request.given.keys() - BoxOptions.model_fields.keys():
            return super().with_options(Request({name: request.given[name] for name in others}))
        changed = copy.copy(self)
        changed._find = people.finder(request)
        return changed

    def prepare(self, item: Any) -> Tensors:
        if isinstance(item, people.PersonFile) and item.box is not None:
            item = people.People(read_image(item), item.box)
        if isinstance(item, people.People):
            image, (boxes, scores) = item.image, people.certain(item.boxes)
        else:
            image = read_image(item)
            boxes, scores = self._find(image)
        sample = self._crop(image, boxes[0] if len(boxes) else whole(image))
        sample |= {"boxes": boxes, "scores": scores}
        return sample | {"image": image} if len(boxes) > 1 else sample

    def item_for(self, feed: Tensors) -> Any:
        pixels = read_image(super().item_for(feed))
        box = whole(pixels)
        margins = box[2:] * (1 - 1 / self.model.warp.padding) / 2
        return people.People(pixels, box + np.concatenate([margins, -margins]))

    def user_inputs(self, request: Request, fallback: Sequence[ValidationSet]) -> Sequence[Path]:
        if labelled := labelled_data(request):
            return largest_people(len(self.labels), *labelled)
        if not request.given.get("images") and super().user_inputs(request, fallback):
            listed = [(s.folder, s.listing) for s in fallback if s.listing and s.indices is None]
            if len(listed) == len(fallback):
                return [path for each in listed for path in largest_people(len(self.labels), *each)]
        return super().user_inputs(request, fallback)

    def interpret(self, outputs: Tensors, sample: Tensors) -> Poses:
        boxes = sample["boxes"]
        found = [self._keypoints(outputs, sample)]
        if len(boxes) > 1:
            others = [self._crop(sample["image"], box) for box in boxes[1:]]
            found += map(self._keypoints, self._run(list(map(self.feed, others))), others)
        points, peaks = (
            np.concatenate([each[name] for each in found])[: len(boxes)]
            for name in (KEYPOINTS, KEYPOINT_SCORES)
        )
        return Poses(boxes, sample["scores"], points, peaks, self.labels)

    def source_result(self, reference: Any, image: Array, sample: Tensors) -> Poses:
        poses: Poses = reference(image, sample["boxes"][0]).poses
        return replace(poses, keypoint_names=self.labels)

    def cases(self, plan: Plan, request: Request) -> Sequence[Callable[[], Case]]:
        makers = super().cases(plan, request)
        return [partial(self._in_a_box, make, turn) for turn, make in enumerate(makers)]

    @property
    def taps(self) -> Sequence[str]:
        return (*super().taps, *self.model.codec.maps)

    def expect(self, reference: Any, case: Case) -> Observation:
        if isinstance(reference, NetworkReference):
            tensor = self.network_input(case.sample)
            maps = reference.run({INPUT: tensor})
            found = self._keypoints(maps, case.sample)
        else:
            trace = reference(case.item, case.sample["boxes"][0])
            tensor, maps, found = trace.input, trace.maps, trace.poses.arrays()
        return Observation(
            {"preprocess": {INPUT: tensor}, "network": maps},
            {"results": found | tie_tolerances(maps, self.model.codec, leeway_of(case.sample))},
        )

    def observe(self, outputs: Tensors, probed: Tensors | None, sample: Tensors) -> Observation:
        tensors, found = self.observe_input(probed, sample), self._keypoints(outputs, sample)
        if holder := outputs if self.model.outputs == "raw" else probed:
            tensors["network"] = {name: holder[name] for name in self.model.codec.maps}
            found |= tie_tolerances(holder, self.model.codec, leeway_of(sample))
        return Observation(tensors, {"results": found})

    def compare(
        self, step: str, expected: Tensors, actual: Tensors, sample: Tensors
    ) -> tuple[int, str | None]:
        return compare_keypoints(expected, actual, sample["scale"], self.labels)

    def shown(self, result: Any) -> Any:
        """Every box was asked for."""
        return result

    def recorded_result(self, record: Tensors) -> Poses:
        points = record[KEYPOINTS]
        around = np.concatenate([points.min(1), points.max(1)], 1)
        return Poses(around, np.ones(len(points)), points, record[KEYPOINT_SCORES], self.labels)

    def snippet(self) -> str | None:
        warp = self.model.warp
        cut = snippets.warped(self.model, warp.padding, align_corners=warp.align_corners)
        return cut + snippets.as_input(self.model)

    def draw(self, picture: Image.Image, result: Poses) -> None:
        draw_poses(picture, result, self.model.skeleton)

    def score(self, predict: Predict, images: Path, annotations: Path) -> Mapping[str, float | int]:
        detects = self._request.read(DetectorOptions).detector is not None

        def find(image: Array, true_boxes: Array) -> Poses:
            return ranked(predict(image if detects else people.People(image, true_boxes)))

        return score_poses(
            predict, find, self.model.skeleton, len(self.labels), images, annotations
        )

    def decoded(self, outputs: Tensors) -> Tensors:
        """The keypoints in the input's pixels: the graph's own, or made on the host."""
        if KEYPOINTS in outputs:
            return outputs
        codec = self.model.codec
        with np.errstate(all="ignore"):  # a bad candidate of the budget's search may give anything
            return decode(HostPeaks(), outputs, codec, outputs[codec.maps[0]].shape[2:])

    def _keypoints(self, outputs: Tensors, sample: Tensors) -> dict[str, Array]:
        decoded = self.decoded(outputs)
        return {
            KEYPOINTS: to_original(decoded[KEYPOINTS], sample),
            KEYPOINT_SCORES: decoded[KEYPOINT_SCORES].copy(),
        }

    def _crop(self, image: Array, box: Array) -> dict[str, Array]:
        return crop(image, box, self.model.warp, self.model.preprocess)

    def _in_a_box(self, make: Callable[[], Case], turn: int) -> Case:
        case = make()
        shares = np.array(_CHECKED_BOXES[turn % len(_CHECKED_BOXES) if case.keep else 0])
        box = shares * np.tile(whole(case.item)[2:], 2)
        return replace(case, sample=self.prepare(people.People(case.item, box)))


def ranked(poses: Poses) -> Poses:
    """With the scores by which mmpose's metric ranks a top-down model's poses."""
    sure = poses.keypoint_scores > _MIN_RANKED_SCORE
    means = (poses.keypoint_scores * sure).sum(1) / np.maximum(sure.sum(1), 1)
    return replace(poses, scores=poses.scores * means)


def plan_one_stage(
    model: Model, request: Request, batch: Extent | None, capabilities: Capabilities
) -> Plan:
    return detection.plan(model, request, batch, capabilities, OneStagePose)


def one_stage_adapter(
    description: Mapping[str, Any], labels: Sequence[str], request: Request
) -> Adapter:
    kind = _OneStageRowsAdapter if description["decoding"].get("rows") else OneStageAdapter
    return kind(description, labels, request)


class OneStageAdapter(DetectionAdapter):
    described = OneStagePose
    model: OneStagePose

    def interpret(self, outputs: Tensors, sample: Tensors) -> Poses:
        return self._poses(super().interpret(outputs, sample))

    def source_result(self, reference: Any, image: Array, sample: Tensors) -> Poses:
        return self._poses(super().source_result(reference, image, sample))

    def compare(
        self, step: str, expected: Tensors, actual: Tensors, sample: Tensors
    ) -> tuple[int, str | None]:
        """The boxes first, as only those that NMS keeps may have keypoints."""
        hidden = (KEYPOINTS,) * self.model.decoding.has_builtin_nms
        boxes = ({k: v for k, v in side.items() if k not in hidden} for side in (expected, actual))
        count, fault = super().compare(step, next(boxes), next(boxes), sample)
        return count, fault or self._stray_keypoint(expected, actual, sample["scale"].mean())

    def recorded_result(self, record: Tensors) -> Poses:
        return self._poses(super().recorded_result(record))

    def snippet(self) -> str | None:
        if not self.model.warps:
            return None
        return snippets.warped(self.model) + snippets.as_input(self.model)

    def draw(self, picture: Image.Image, result: Poses) -> None:
        draw_poses(picture, result, self.model.skeleton)

    def annotated(self, folder: Path, annotations: Path) -> Sequence[Path]:
        return ImageAdapter.annotated(self, folder, annotations)  # from COCO's file alone

    def score(self, predict: Predict, images: Path, annotations: Path) -> Mapping[str, float | int]:
        skeleton, count = self.model.skeleton, len(self.labels)
        return score_poses(
            predict, lambda image, _: predict(image), skeleton, count, images, annotations
        )

    def _sample(self, image: Array, size: tuple[int, int] | None) -> Tensors:
        rule = self.model.preprocess
        if not self.model.warps:
            return super()._sample(image, size)
        return fit(image, rule, size or rule.size)

    def _poses(self, found: Detections) -> Poses:
        assert found.keypoints is not None
        assert found.keypoint_scores is not None
        return Poses(found.boxes, found.scores, found.keypoints, found.keypoint_scores, self.labels)

    def _stray_keypoint(self, expected: Tensors, actual: Tensors, scale: float) -> str | None:
        """Clipping can make boxes alike, so any of a pose's twins may have its keypoints."""
        for row, (box, score) in enumerate(zip(expected["boxes"], expected["scores"], strict=True)):
            gaps = error_ratios(actual["boxes"] * scale, actual["scores"], box * scale, score)
            points, matches = expected[KEYPOINTS][row], np.flatnonzero(gaps <= 1)
            size = max(np.ptp(points, axis=0).max(), (box[2:] - box[:2]).max()) * scale
            moved = np.abs(actual[KEYPOINTS][matches] - points).max(2) * scale
            changed = np.abs(actual[KEYPOINT_SCORES][matches] - expected[KEYPOINT_SCORES][row])
            right = (moved <= _PIXEL_TOLERANCE + _SIZE_SHARE * size) & (changed <= SCORE_TOLERANCE)
            if matches.size and not right.all(1).any():
                name = self.labels[int(right[0].argmin())]
                return f"keypoint {name} of pose {row + 1} differs from the source's"
        return None


class _OneStageRowsAdapter(OneStageAdapter, RowsAdapter):
    pass


def draw_poses(picture: Image.Image, poses: Poses, skeleton: Skeleton) -> None:
    pen, far = Pen(picture), 2 * max(picture.size)
    radius = 2 * pen.width
    for index in reversed(range(len(poses))):  # the best ones on top
        colour = colour_of(index)
        x1, y1, x2, y2 = poses.boxes[index].tolist()
        pen.draw.rectangle((x1, y1, x2, y2), outline=colour, width=pen.width)
        pen.caption(x1, y1 - pen.line_height, f"{poses.scores[index]:.2f}", colour)
        points = poses.keypoints[index]
        sure = (poses.keypoint_scores[index] >= _MIN_DRAWN_SCORE) & (np.abs(points) < far).all(1)
        for link in map(list, skeleton.links):
            if sure[link].all():
                pen.draw.line(points[link].ravel().tolist(), fill=colour, width=pen.width + 1)
        for x, y in points[sure].tolist():
            pen.draw.ellipse((x - radius, y - radius, x + radius, y + radius), fill="red")
