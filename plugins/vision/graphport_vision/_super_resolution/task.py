"""Planning, reading, verifying and saving an upscaled image."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image

from graphport.plugin import (
    Case,
    NetworkReference,
    Observation,
    Request,
    RequestError,
    Tensors,
    ValidationSet,
)
from graphport_onnx.inputs import Size
from graphport_vision import _snippets as snippets
from graphport_vision._adapter import ImageAdapter, Predict
from graphport_vision._description import Array, Preprocess, leeway_of
from graphport_vision._images import read_image
from graphport_vision._metrics import subsample
from graphport_vision._names import INPUT
from graphport_vision._super_resolution.description import (
    LEVELS,
    PIXELS,
    UPSCALED,
    Upscaled,
    Upscaler,
)
from graphport_vision._super_resolution.metrics import image_pairs, score_upscaler

# As a share of the network's peak: what the check of its output allows.
_TIE = 1e-4
_KEPT_VALUES = 16384
_PICTURED_SIDE = 128
# Where the size is free, calibration and the budget see at most this much of an image's side.
_SAMPLED_SIDE = 256


class UpscalingAdapter(ImageAdapter[Upscaler]):
    described = Upscaler

    def __init__(
        self, description: Mapping[str, Any], labels: Sequence[str], request: Request
    ) -> None:
        super().__init__(description, labels, request)
        self._size = self.model.size or Size.parse("dynamic")
        # The files that a conversion takes its samples from. A part of each will do.
        self._sampled: set[Path] = set()

    def user_inputs(self, request: Request, fallback: Sequence[ValidationSet]) -> Sequence[Path]:
        paths = super().user_inputs(request, fallback)
        self._sampled.update(paths)
        return paths

    def examples(self) -> Sequence[Array]:
        return [middle(each, self.model.preprocess.size)[0] for each in super().examples()]

    def prepare(self, item: Any) -> Tensors:
        image = read_image(item)
        if isinstance(item, Path) and item in self._sampled:
            room = self._size.height.clamp(_SAMPLED_SIDE), self._size.width.clamp(_SAMPLED_SIDE)
            part, corner = middle(image, room)
            sample = padded_sample(part, self._size_for(part), corner)
        else:
            size = self._asked_size or self._size_for(image)
            if image.shape[0] > size[0] or image.shape[1] > size[1]:
                raise self._too_large(item, image)
            sample = padded_sample(image, size)
        return {**sample, "original_size": np.array(image.shape[:2])}

    def interpret(self, outputs: Tensors, sample: Tensors) -> Upscaled:
        image = self._unpadded(pixels_of(outputs, self.model.preprocess), sample)
        return Upscaled(np.ascontiguousarray(image), self.model.scale)

    def source_result(self, reference: Any, image: Array, sample: Tensors) -> Upscaled:
        return self.interpret({LEVELS: reference(image, self.canvas(sample)).levels}, sample)

    @property
    def taps(self) -> Sequence[str]:
        inner = {"raw": (), "decoded": (UPSCALED,), "final": (UPSCALED, LEVELS)}
        return (*super().taps, *inner[self.model.outputs])

    def expect(self, reference: Any, case: Case) -> Observation:
        if isinstance(reference, NetworkReference):
            tensor = self.network_input(case.sample)
            upscaled = reference.run({INPUT: tensor})[UPSCALED]
            levels = levels_of({UPSCALED: upscaled}, self.model.preprocess)
        else:
            trace = reference(case.item, self.canvas(case.sample))
            tensor, upscaled, levels = trace.input, trace.upscaled, trace.levels
        results = self._results({LEVELS: levels}, case.sample)
        return Observation(
            {"preprocess": {INPUT: tensor}, "network": {UPSCALED: upscaled}},
            {"results": results | self._unrounded(upscaled, levels, case.sample)},
        )

    def observe(self, outputs: Tensors, probed: Tensors | None, sample: Tensors) -> Observation:
        tensors, results = self.observe_input(probed, sample), self._results(outputs, sample)
        inner = {**(probed or {}), **outputs}
        if UPSCALED in inner:
            tensors["network"] = {UPSCALED: inner[UPSCALED]}
            levels = levels_of(inner, self.model.preprocess)
            results |= self._unrounded(inner[UPSCALED], levels, sample)
        return Observation(tensors, {"results": results})

    def compare(
        self, step: str, expected: Tensors, actual: Tensors, sample: Tensors
    ) -> tuple[int, str | None]:
        """Each byte must be the source's level rounded, and may go either way only near a half."""
        if not np.array_equal(expected["size"], actual["size"]):
            return 0, f"the image is {actual['size'].tolist()}, not {expected['size'].tolist()}"
        wanted = expected.get(LEVELS, expected[PIXELS]).astype(np.float64)
        gaps = np.abs(actual[PIXELS] - wanted)
        # A byte whose level is not known may lie a half from it.
        if wrong := np.count_nonzero(~(gaps <= 0.5 + expected.get("tie", 0.5))):
            worst = gaps.argmax()
            return 0, (
                f"{wrong} of {gaps.size} values of the image differ with no tie to explain it; "
                f"one is {actual[PIXELS][worst]}, and {wanted[worst]:.2f} in the source"
            )
        return gaps.size, None

    def _drawn(self, picture: Image.Image, result: Any) -> Image.Image:
        return Image.fromarray(result.image[..., ::-1])

    def recorded_result(self, record: Tensors) -> Upscaled:
        return Upscaled(record["middle"], self.model.scale)

    def pictures(
        self, cases: Sequence[tuple[str, Tensors, Tensors, Tensors]]
    ) -> Sequence[tuple[str, bytes, bytes]]:
        return super().pictures([case for case in cases if "middle" in case[2]])

    def snippet(self) -> str | None:
        height, width = self.model.preprocess.size
        cut = f"pixels = image[:{height}, :{width}]  # a part; images are never resized\n"
        return snippets.READ + cut + snippets.as_input(self.model)

    def _picture(self, photo: Path, record: Tensors) -> Image.Image:
        return Image.fromarray(self.recorded_result(record).image[..., ::-1])

    def draw(self, picture: Image.Image, result: Upscaled) -> None:
        """For a picture that must keep its size: the middle of the result, pixel for pixel."""
        part, _ = middle(result.image, (picture.height, picture.width))
        picture.paste(Image.fromarray(part[..., ::-1]))

    def annotated(self, folder: Path, annotations: Path) -> Sequence[Path]:
        return list(image_pairs(folder, annotations, self.model.scale))

    def score(self, predict: Predict, images: Path, annotations: Path) -> Mapping[str, float | int]:
        return score_upscaler(predict, self.model, images, annotations)

    def _case(self, name: str, image: Array, size: tuple[int, int] | None, keep: bool) -> Case:
        """A part of the image, since the whole can take minutes."""
        size = size or self.model.preprocess.size
        part, _ = middle(image, size)
        return Case(f"{name} at {size[0]}x{size[1]}", part, padded_sample(part, size), keep)

    def _size_for(self, image: Array) -> tuple[int, int]:
        """The smallest input that holds the image, or else the largest there is."""
        rule = self.model.size_rule
        height, width = (
            math.ceil(max(side, rule.smallest) / rule.multiple) * rule.multiple
            for side in image.shape[:2]
        )
        return self._size.height.clamp(height), self._size.width.clamp(width)

    def _too_large(self, item: Any, image: Array) -> RequestError:
        name = item if isinstance(item, str | os.PathLike) else "The image"
        limit = Size.parse(self._asked_size) if self._asked_size else self._size
        return RequestError(
            f"{name} is {image.shape[0]}x{image.shape[1]}, which an input of {limit} cannot hold. "
            "An upscaler shrinks no image.",
            "Leave --size out."
            if self._asked_size
            else "Convert the source again with --size dynamic, or with a size that holds it.",
        )

    def _unpadded(self, image: Array, sample: Tensors) -> Array:
        _, _, width, height = sample["content"] * self.model.scale
        return image[:height, :width]

    def _results(self, outputs: Tensors, sample: Tensors) -> dict[str, Array]:
        image = self.interpret(outputs, sample).image
        return {
            "size": np.array(image.shape),
            PIXELS: subsample(image, _KEPT_VALUES),
            "middle": middle(image, (_PICTURED_SIDE, _PICTURED_SIDE))[0],
        }

    def _unrounded(self, upscaled: Array, levels: Array, sample: Tensors) -> dict[str, Array]:
        image = self._unpadded(levels[0].transpose(1, 2, 0), sample)
        tie = _TIE * leeway_of(sample) * np.abs(upscaled).max() * max(self.model.preprocess.std)
        return {LEVELS: subsample(image, _KEPT_VALUES), "tie": np.array(tie)}


def padded_sample(image: Array, size: tuple[int, int], corner: tuple[int, int] = (0, 0)) -> Tensors:
    """``corner`` (y, x) is where ``image`` lies in the file that it was cut from."""
    height, width = image.shape[:2]
    below, right = size[0] - height, size[1] - width
    return {
        "pixels": cv2.copyMakeBorder(image, 0, below, 0, right, cv2.BORDER_REPLICATE),
        "content": np.array([0, 0, width, height]),
        "corner": np.array(corner),
        "own_size": np.array(not below and not right),
    }


def middle(image: Array, size: tuple[int, int]) -> tuple[Array, tuple[int, int]]:
    """The central part, no larger than the size, and its corner."""
    top, left = (
        max(0, (side - room) // 2) for side, room in zip(image.shape[:2], size, strict=True)
    )
    return np.ascontiguousarray(image[top : top + size[0], left : left + size[1]]), (top, left)


def levels_of(outputs: Tensors, rule: Preprocess) -> Array:
    """BGR from 0 to 255, [1, 3, H, W], from a graph of the raw or the decoded form."""
    if LEVELS in outputs:
        return outputs[LEVELS]
    std, mean = (np.array(each, np.float32)[:, None, None] for each in (rule.std, rule.mean))
    levels: Array = np.clip(outputs[UPSCALED] * std + mean, 0, 255)
    return levels[:, ::-1] if rule.color_order == "RGB" else levels


def pixels_of(outputs: Tensors, rule: Preprocess) -> Array:
    """[H, W, 3], padding included."""
    if PIXELS in outputs:
        return np.asarray(outputs[PIXELS][0])
    levels = np.nan_to_num(levels_of(outputs, rule)[0])
    return np.asarray(levels.round(), np.uint8).transpose(1, 2, 0)
