"""Carrying out a ``Warp``. The types of its numbers are mmpose's: an error can tip a pixel."""

from __future__ import annotations

import cv2
import numpy as np

from graphport_vision._image_model import Array, Preprocess
from graphport_vision._pose.description import Warp
from graphport_vision._preprocess import pad_colour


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
