"""Carrying out a ``Preprocess`` description, and undoing its geometry."""

from __future__ import annotations

import math

import cv2
import numpy as np
from PIL import Image

from graphport.plugin import Tensors
from graphport_vision import _bilinear
from graphport_vision._description import Array, Preprocess, Varying
from graphport_vision._images import limit_pixels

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


def own_size(image: Array, rule: Preprocess) -> tuple[int, int] | None:
    """The input size that a varying pipeline gives the image."""
    if rule.varying is None:
        return None
    least, step = rule.varying.least_padding, rule.varying.multiple
    height, width = (
        math.ceil((side + least) / step) * step for side in _limited(image, rule.varying)
    )
    return height, width


def pad_colour(rule: Preprocess) -> tuple[float, ...]:
    """In BGR order, as the pixels are."""
    return rule.pad_value[:: 1 if rule.color_order == "BGR" else -1]


def make_sample(image: Array, rule: Preprocess, size: tuple[int, int] | None) -> Tensors:
    """``pixels`` (BGR), and what led to them. With no size, the image gets its ``own_size``.

    ``scale`` and ``offset`` (x, y) take a point of the image to the input. ``content`` is the box
    (x1, y1, x2, y2) that is not padding.
    """
    original_size, is_own = image.shape[:2], size is None
    corner = (0, 0)
    if rule.color_order == "grey":
        image = cv2.cvtColor(_grey(image, rule), cv2.COLOR_GRAY2BGR)
    if rule.resize == "crop-first":
        top, left, bottom, right = central_square(
            image.shape[0], image.shape[1], rule.crop_fraction, rule.placement
        )
        image, corner = image[top:bottom, left:right], (left, top)
    height, width = image.shape[:2]
    if size is None:
        size = own_size(image, rule)
        assert size
        assert rule.varying
        new_size = _limited(image, rule.varying)
    else:
        new_size = resized_size(height, width, goal_size(rule, size), rule.resize, rule.enlarges)
    new_height, new_width = (max(1, side) for side in new_size)
    limit_pixels(new_height, new_width, f"Resized for this model, an image of {height}x{width}")
    limit_pixels(*size, "The model's input")
    resized = _resize(image, new_height, new_width, rule)

    top, left = (
        start_of(new_height, size[0], rule.placement),
        start_of(new_width, size[1], rule.placement),
    )
    pad = [round(value) for value in pad_colour(rule)]
    visible = resized[max(-top, 0) : size[0] - top, max(-left, 0) : size[1] - left]
    y1, x1 = max(top, 0), max(left, 0)
    y2, x2 = y1 + visible.shape[0], x1 + visible.shape[1]
    pixels = cv2.copyMakeBorder(
        visible, y1, size[0] - y2, x1, size[1] - x2, cv2.BORDER_CONSTANT, value=pad
    )

    offset = np.array([left, top], float)
    if rule.placement == "center-half":
        offset = np.array([size[1] - new_width, size[0] - new_height]) / 2
    scale_y = new_height / height
    scale = np.array([scale_y if rule.resize == "fit-truncated" else new_width / width, scale_y])
    return {
        "pixels": pixels,
        "scale": scale,
        "offset": offset - corner * scale,
        "content": np.array([x1, y1, x2, y2]),
        "original_size": np.array(original_size),
        "own_size": np.array(is_own),
    }


def whole_input(images: Array) -> Tensors:
    """The sample of an image that is the network's input itself. It has no pixels to read."""
    height, width = images.shape[2:]
    return {
        "pixels": np.empty((height, width, 0), np.uint8),
        "scale": np.ones(2),
        "offset": np.zeros(2),
        "content": np.array([0, 0, width, height]),
        "original_size": np.array([height, width]),
        "own_size": np.array(False),
    }


def normalise(sample: Tensors, rule: Preprocess) -> Array:
    """The network's input, float32 [1, channels, H, W]."""
    planes = sample["pixels"].transpose(2, 0, 1)
    tensor = np.array(planes[::-1] if rule.color_order == "RGB" else planes, np.float32, order="C")
    if any(value % 1 for value in rule.pad_value):  # bytes could only come close
        x1, y1, x2, y2 = sample["content"]
        for margin in (tensor[:, :y1], tensor[:, y2:], tensor[:, :, :x1], tensor[:, :, x2:]):
            margin[...] = np.reshape(rule.pad_value, (3, 1, 1))
    tensor -= np.array(rule.mean, np.float32)[:, None, None]
    tensor /= np.array(rule.std, np.float32)[:, None, None]
    return tensor[None, : rule.channels]


def to_original(points: Array, sample: Tensors) -> Array:
    """Points of the network's input, in the pixels of the original image.

    Args:
        points: [..., 2], as x and y.
        sample: What ``prepare`` made of the image.
    """
    moved: Array = (points - sample["offset"]) / sample["scale"]
    return moved.astype(np.float32)


def _grey(image: Array, rule: Preprocess) -> Array:
    """The two libraries round differently."""
    if rule.library == "opencv":
        return cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)
    return np.asarray(Image.fromarray(image[..., ::-1]).convert("L"))


def _resize(image: Array, height: int, width: int, rule: Preprocess) -> Array:
    shrinks = height * width < image.shape[0] * image.shape[1]
    method = (
        rule.shrinking_interpolation
        if shrinks and rule.shrinking_interpolation
        else rule.interpolation
    )
    if rule.floats:
        planes = np.ascontiguousarray(image.transpose(2, 0, 1), np.float32)
        if rule.library == "opencv" and method == "bilinear":  # with PyTorch's rounding errors
            return np.dstack(list(_bilinear.resize(planes, (height, width), align_corners=False)))
        return np.dstack([_resize_with(rule.library, method, p, height, width) for p in planes])
    return _resize_with(rule.library, method, image, height, width)


def _resize_with(library: str, method: str, image: Array, height: int, width: int) -> Array:
    if library == "opencv":
        return cv2.resize(image, (width, height), interpolation=_OPENCV[method])
    return np.asarray(Image.fromarray(image).resize((width, height), _PILLOW[method]))


# Each rule below keeps its origin's order of operations: a rounding error moves a whole pixel.


def _limited(image: Array, varying: Varying) -> tuple[int, int]:
    height, width = image.shape[:2]
    if varying.limits and varying.rounding in ("detr", "dpt"):
        rule, step = _as_detr if varying.rounding == "detr" else _as_dpt, varying.multiple
        rows, columns = (max(n, 1) * step for n in rule(height, width, varying.limits, step))
        return rows, columns
    factor = 1.0
    if varying.limits:
        factor = min(varying.limits[0] / max(height, width), varying.limits[1] / min(height, width))
    if varying.halves_to_even:
        return max(1, round(height * factor)), max(1, round(width * factor))
    half = 0 if varying.rounding == "down" else 0.5
    return max(1, int(height * factor + half)), max(1, int(width * factor + half))


def _as_detr(height: int, width: int, limits: tuple[int, int], step: int) -> tuple[int, int]:
    """The sides, in steps."""
    short, long = sorted((height, width))
    goal = limits[0] * short / long if long / short * limits[1] > limits[0] else limits[1]
    if round(goal) != short:
        short, long = round(goal), int(goal * long / short)
    return (short // step, long // step) if height <= width else (long // step, short // step)


def _as_dpt(height: int, width: int, limits: tuple[int, int], step: int) -> tuple[int, int]:
    factor = min(limits[0] / height, limits[1] / width, key=lambda scale: abs(1 - scale))
    return round(factor * height / step), round(factor * width / step)


def goal_size(rule: Preprocess, size: tuple[int, int]) -> tuple[int, int]:
    """The size to resize for, before any crop."""
    fraction = 1 if rule.resize == "crop-first" else rule.crop_fraction
    return math.floor(size[0] / fraction), math.floor(size[1] / fraction)


def central_square(h: int, w: int, fraction: float, placement: str) -> tuple[int, int, int, int]:
    side, whole = fraction * min(h, w), int if placement == "center-down" else round
    top, left = whole((h - side) / 2), whole((w - side) / 2)
    bottom, right = (max(start + 1, int(start + side - 1) + 1) for start in (top, left))
    return top, left, bottom, right


def resized_size(
    h: int, w: int, goal: tuple[int, int], rule: str, enlarges: bool
) -> tuple[int, int]:
    rows, columns = goal
    if rule in ("stretch", "crop-first"):
        return goal
    if rule == "fit-truncated":
        ratio = h / w
        tall = ratio > rows / columns
        return (rows, int(rows / ratio)) if tall else (int(columns * ratio), columns)
    zoom = min(rows / h, columns / w)
    if rule == "fit-scaled":
        return round(h * zoom), round(w * zoom)
    if rule in ("fit-half-up", "fit-down"):
        half = 0.5 if rule == "fit-half-up" else 0
        return int(h * zoom + half), int(w * zoom + half)
    if rule == "cover" and rows == columns:
        longer = int(rows * max(h, w) / min(h, w))
        return (longer, columns) if h > w else (rows, longer)
    shrink = (max if rule == "fit" else min)(h / rows, w / columns)
    return (h, w) if shrink < 1 and not enlarges else (round(h / shrink), round(w / shrink))


def start_of(length: int, room: int, placement: str) -> int:
    """Where the resized image starts in the input: negative if it is cropped."""
    if placement == "top-left":
        return 0
    if length > room:
        return -(int if placement == "center-down" else round)((length - room) / 2)
    return (room - length + (placement == "center-up")) // 2
