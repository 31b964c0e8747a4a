"""From an image to the input, and from the outputs to an image, on the host."""

from __future__ import annotations

import math

import cv2
import numpy as np

from graphport.plugin import Tensors
from graphport_vision._image_model import Array, Preprocess
from graphport_vision._super_resolution.description import LEVELS, PIXELS, UPSCALED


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


def spread(image: Array, count: int) -> Array:
    """About so many values, from all rows, columns and colours."""
    step = math.ceil(image.size / count)
    while math.gcd(step, image.size) > 1:
        step += 1
    return np.ravel(image)[::step].copy()
