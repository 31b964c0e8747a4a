"""Where a top-down model's boxes come from, and how a box becomes the input.

The types of the warp's numbers are mmpose's: a rounding error can tip a pixel.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import cv2
import numpy as np

import graphport
from graphport.plugin import Request, RequestError
from graphport_vision._description import Array, Preprocess
from graphport_vision._pose import BoxOptions, DetectorOptions
from graphport_vision._pose.description import Warp
from graphport_vision._preprocess import pad_colour

#: Gives an image's boxes [N, 4] and their scores.
Finder: TypeAlias = "Callable[[Array], tuple[Array, Array]]"

if TYPE_CHECKING:
    _Path = Path
else:
    _Path = type(Path())  # before Python 3.12, only the system's own kind can be subclassed


@dataclass(frozen=True)
class People:
    """An input whose boxes are known."""

    image: Array
    boxes: Array


class PersonFile(_Path):
    """An annotated image, which stands for one of its people in calibration and the budget."""

    box: Array | None = None


def finder(request: Request) -> Finder:
    boxes, options = request.read(BoxOptions).boxes, request.read(DetectorOptions)
    if options.detector is None:
        for name in options.model_fields_set:
            raise RequestError(
                f"--{name.replace('_', '-')} needs --detector.", "Give both, or neither."
            )
        if boxes is None:
            return lambda image: certain(whole(image))
        return lambda image: certain(np.array(boxes))
    if boxes is not None:
        raise RequestError(
            "--boxes and --detector each say where the people are.", "Give only one of them."
        )
    return _detector(graphport.Bundle(options.detector), options, request.threads)


def certain(boxes: Array) -> tuple[Array, Array]:
    rows = boxes.astype(np.float32).reshape(-1, 4)
    return rows, np.ones(len(rows), np.float32)


def _detector(bundle: graphport.Bundle, options: DetectorOptions, threads: int | None) -> Finder:
    if bundle.manifest.task != "detection":
        raise RequestError(
            f"--detector {bundle.path} is not a detector: its task is {bundle.manifest.task}.",
            "Give the bundle of a model that finds boxes.",
        )
    names = bundle.manifest.labels
    wanted = options.detector_class or (names[0] if len(names) == 1 else "person")
    labels = [label for label, name in enumerate(names) if name.casefold() == wanted.casefold()]
    if not labels:
        raise RequestError(
            f"{bundle.path} has no class {wanted!r}.",
            f"Name one of its labels.txt with --detector-class, such as {names[0]!r}.",
        )
    predict = graphport.load(bundle, threads=threads)

    def find(image: Array) -> tuple[Array, Array]:
        found = predict(image).above(options.detector_score)
        has_area = (found.boxes[:, 2:] > found.boxes[:, :2]).all(1)
        taken = np.isin(found.labels, labels) & has_area
        return found.boxes[taken], found.scores[taken]

    return find


def whole(image: Array) -> Array:
    return np.array([0, 0, image.shape[1], image.shape[0]], np.float32)


def crop(image: Array, box: Array, warp: Warp, rule: Preprocess) -> dict[str, Array]:
    """The sample of one box, with the keys of ``make_sample``."""
    height, width = rule.size
    box = box.astype(np.float32)
    extent, ratio = (box[2:] - box[:2]) * warp.padding, np.float32(width / height)
    if extent[0] > extent[1] * ratio:
        extent[1] = extent[0] / ratio
    else:
        extent[0] = extent[1] * ratio
    centre = (box[:2] + box[2:]) / 2
    return _sample(image, centre, extent, rule, rule.size, warp.align_corners)


def fit(image: Array, rule: Preprocess, size: tuple[int, int]) -> dict[str, Array]:
    """The sample of a whole image, in the middle of an input of that size."""
    (height, width), ratio = size, image.shape[1] / image.shape[0]
    sides = whole(image)[2:]
    filled = min(width, height * ratio), min(height, width / ratio)
    extent = sides.astype(np.float64) * (width, height) / filled
    return _sample(image, sides / 2, extent.astype(np.float32), rule, size, align_corners=False)


def _sample(
    image: Array,
    centre: Array,
    extent: Array,
    rule: Preprocess,
    size: tuple[int, int],
    align_corners: bool,
) -> dict[str, Array]:
    sides = np.array(size[::-1], np.float32)
    matrix: Array
    if align_corners:
        zoom = (sides - 1) / extent
        matrix = np.column_stack([np.diag(zoom), zoom * (extent / 2 - centre)])
    else:
        matrix = cv2.getAffineTransform(_triangle(centre, extent), _triangle(sides / 2, sides))
    pad = pad_colour(rule)
    scale = sides.astype(np.float64) / extent
    return {
        "pixels": cv2.warpAffine(
            image, matrix, size[::-1], flags=cv2.INTER_LINEAR, borderValue=pad
        ),
        "scale": scale,
        "offset": sides / 2 - centre * scale,
        "content": np.array([0, 0, size[1], size[0]]),
        "original_size": np.array(image.shape[:2]),
        "own_size": np.array(False),
    }


def _triangle(centre: Array, extent: Array) -> Array:
    """An area's centre, the middle of its left side, and a point as far below that."""
    x, y = centre
    left = x - extent[0] / np.float32(2)
    return np.array([[x, y], [left, y], [left, y + (x - left)]], np.float32)
