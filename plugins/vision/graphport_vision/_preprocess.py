"""Carrying out a ``Preprocess`` description, and undoing its geometry."""

from __future__ import annotations

import math

import cv2
import numpy as np
from PIL import Image

from graphport.plugin import Tensors
from graphport_vision._image_model import Array, Preprocess

_OPENCV = {
    "nearest": cv2.INTER_NEAREST,
    "bilinear": cv2.INTER_LINEAR,
    "bicubic": cv2.INTER_CUBIC,
    "area": cv2.INTER_AREA,
    "lanczos": cv2.INTER_LANCZOS4,
}
_PILLOW = {
    "nearest": Image.Resampling.NEAREST,
    "bilinear": Image.Resampling.BILINEAR,
    "bicubic": Image.Resampling.BICUBIC,
    "area": Image.Resampling.BOX,
    "lanczos": Image.Resampling.LANCZOS,
}


def make_sample(image: Array, rule: Preprocess, size: tuple[int, int]) -> Tensors:
    """``pixels`` (BGR, of that size), and the ``scale`` and ``offset`` (x, y) that led to them."""
    height, width = image.shape[:2]
    new_height, new_width = (max(1, side) for side in _resized_size((height, width), rule, size))
    if rule.library == "opencv":
        resized = cv2.resize(
            image, (new_width, new_height), interpolation=_OPENCV[rule.interpolation]
        )
    else:
        picture = Image.fromarray(image).resize(
            (new_width, new_height), _PILLOW[rule.interpolation]
        )
        resized = np.asarray(picture)

    top, left = _offset(new_height, size[0], rule), _offset(new_width, size[1], rule)
    pad = rule.pad_value if rule.color_order == "BGR" else rule.pad_value[::-1]
    visible = resized[max(-top, 0) : size[0] - top, max(-left, 0) : size[1] - left]
    above, before = max(top, 0), max(left, 0)
    below, after = size[0] - above - visible.shape[0], size[1] - before - visible.shape[1]
    pixels = cv2.copyMakeBorder(
        visible, above, below, before, after, cv2.BORDER_CONSTANT, value=pad
    )

    scale_y = new_height / height
    scale_x = scale_y if rule.resize == "fit-truncated" else new_width / width
    return {
        "pixels": pixels,
        "scale": np.array([scale_x, scale_y]),
        "offset": np.array([left, top]),
        "original_size": np.array([height, width]),
    }


def normalise(pixels: Array, rule: Preprocess) -> Array:
    """float32 [1, 3, H, W] from BGR pixels."""
    planes = pixels.transpose(2, 0, 1)
    tensor = np.ascontiguousarray(planes[::-1] if rule.color_order == "RGB" else planes, np.float32)
    tensor -= np.array(rule.mean, np.float32)[:, None, None]
    tensor /= np.array(rule.std, np.float32)[:, None, None]
    return tensor[None]


def to_original(points: Array, sample: Tensors) -> Array:
    """Points [..., 2] of the input, in the pixels of the original image."""
    moved: Array = (points - sample["offset"]) / sample["scale"]
    return moved.astype(np.float32)


def _resized_size(
    image: tuple[int, int], rule: Preprocess, size: tuple[int, int]
) -> tuple[int, int]:
    # Each rule keeps its origin's order of operations, since a rounding error moves a whole pixel.
    height, width = image
    goal_height, goal_width = (math.floor(side / rule.crop_fraction) for side in size)
    if rule.resize == "stretch":
        return goal_height, goal_width
    if rule.resize == "fit-truncated":
        ratio = height / width
        if ratio > goal_height / goal_width:
            return goal_height, int(goal_height / ratio)
        return int(goal_width * ratio), goal_width
    if rule.resize == "cover" and goal_height == goal_width:
        longer = int(goal_height * max(image) / min(image))
        return (longer, goal_width) if height > width else (goal_height, longer)
    shrink = (max if rule.resize == "fit" else min)(height / goal_height, width / goal_width)
    return round(height / shrink), round(width / shrink)


def _offset(length: int, room: int, rule: Preprocess) -> int:
    """Where the resized image starts in the input: negative if it is cropped."""
    if rule.placement == "top-left":
        return 0
    return (room - length) // 2 if length <= room else -round((length - room) / 2)
