"""Carrying out a ``Codec``, on the host or in a graph. ``ops`` is one of ``ops.py``."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from graphport_vision._image_model import Array
from graphport_vision._pose.description import HEATMAPS, KEYPOINT_SCORES, KEYPOINTS, Codec

#: The cells (x, y) around a peak that refining it may read.
_AROUND = tuple((x, y) for x in range(-2, 3) for y in range(-2, 3) if abs(x) + abs(y) <= 2)
#: Values are kept within these before their logarithm is taken.
_LOGGED = {"dark": (1e-10, 1e30), "udp": (1e-3, 50.0)}
_EPSILON = float(np.finfo(np.float32).eps)


@dataclass(frozen=True)
class Peaks:
    """Each keypoint's highest cell. Arrays are [B, K, 1] unless they say otherwise."""

    #: [B, K, cells]: the map that was searched.
    rows: Any
    value: Any
    x: Any
    y: Any
    #: [B, K, neighbours]: the values that refine the place. Past a border the last is repeated.
    around: Any
    #: By what the blurred map was multiplied, to be as high as before.
    gain: Any


def decode(ops: Any, maps: Mapping[str, Any], codec: Codec, grid: Sequence[int]) -> dict[str, Any]:
    """Keypoints [B, K, 2] in the input's pixels, and scores [B, K]. ``grid`` is a heatmap's."""
    if codec.kind == "simcc":
        vectors = [maps[name] for name in codec.maps]
        across, down = map(ops.largest, vectors)
        scores = ops.where(down < across, down, across)
        cells = ops.where(scores > 0, ops.join(list(map(ops.place_of_largest, vectors))), -1)
    else:
        peaks = find_peaks(ops, maps[HEATMAPS], codec, grid)
        cells = ops.join([peaks.x, peaks.y]) + refinement(ops, peaks, codec, grid)
        scores = peaks.value / 255 + 0.5 if codec.kind == "megvii" else peaks.value
    return {
        KEYPOINTS: cells * np.array(codec.cell, np.float32),
        KEYPOINT_SCORES: ops.reshape(scores, [0, 0]),
    }


def find_peaks(ops: Any, planes: Any, codec: Codec, grid: Sequence[int]) -> Peaks:
    height, width = grid
    rows = smooth = ops.reshape(planes, [0, 0, height * width])
    gain: Any = 1.0
    if codec.kind != "quarter":
        across = ops.dot(planes, _blurring(width, codec.blur))
        both = ops.turned(ops.dot(ops.turned(across), _blurring(height, codec.blur)))
        smooth = ops.reshape(both, [0, 0, height * width])
        gain = ops.largest(rows) / _as_divisor(ops, ops.largest(smooth))
        smooth = smooth * gain
    if codec.kind == "megvii":
        rows = smooth
    value, place = ops.largest(rows), ops.place_of_largest(rows)
    line = ops.floor((place + 0.5) / width)
    x, y = (ops.where(value > 0, each, -1) for each in (place - line * width, line))
    right, below = np.array(_AROUND, np.float32).T
    places = ops.clip(y + below, 0, height - 1) * width + ops.clip(x + right, 0, width - 1)
    return Peaks(rows, value, x, y, ops.take(smooth, places), gain)


def refinement(ops: Any, peaks: Peaks, codec: Codec, grid: Sequence[int]) -> Any:
    """How far each keypoint lies from its peak, in cells: [B, K, 2]."""
    height, width = grid
    values = peaks.around
    if codec.kind in _LOGGED:
        values = ops.log(ops.clip(values, *_LOGGED[codec.kind]))

    def at(x: int, y: int) -> Any:
        place = _AROUND.index((x, y))
        return ops.part(values, place, place + 1)

    def inside(left: int, top: int, right: int, bottom: int) -> Any:
        """1 where the peak keeps these distances from the borders, and else 0."""
        x = _one_if(ops, peaks.x > left - 0.5) * _one_if(ops, peaks.x < width - right)
        return x * _one_if(ops, peaks.y > top - 0.5) * _one_if(ops, peaks.y < height - bottom)

    dx, dy = (at(1, 0) - at(-1, 0)) / 2, (at(0, 1) - at(0, -1)) / 2
    if codec.kind in ("quarter", "megvii"):
        slopes = ops.join([dx, dy])
        step = (_one_if(ops, slopes > 0) - _one_if(ops, slopes < 0)) / 4
        if codec.kind == "megvii":
            return (step + 0.5) * inside(2, 2, 1, 1)
        return step * ops.join([inside(2, 1, 1, 0), inside(1, 2, 0, 1)])

    twice = at(0, 0) * 2
    if codec.kind == "dark":
        xx, yy = (at(2, 0) - twice + at(-2, 0)) / 4, (at(0, 2) - twice + at(0, -2)) / 4
        xy = (at(1, 1) - at(1, -1) - at(-1, 1) + at(-1, -1)) / 4
        return _newton(ops, dx, dy, xx, xy, yy) * inside(2, 2, 2, 2)
    xx, yy = at(1, 0) - twice + at(-1, 0), at(0, 1) - twice + at(0, -1)
    xy = (at(1, 1) - twice + at(-1, -1) - xx - yy) / 2
    return _newton(ops, dx, dy, xx + _EPSILON, xy, yy + _EPSILON)


def _newton(ops: Any, dx: Any, dy: Any, xx: Any, xy: Any, yy: Any) -> Any:
    """The way to the top of the quadratic with these derivatives; none if it has no top."""
    determinant = xx * yy - xy * xy
    way = ops.join([xy * dy - yy * dx, xy * dx - xx * dy]) / _as_divisor(ops, determinant)
    return way * _nonzero(ops, determinant)


def _one_if(ops: Any, condition: Any) -> Any:
    return ops.where(condition, 1, 0)


def _nonzero(ops: Any, array: Any) -> Any:
    """0 where the array is 0, and else 1."""
    return _one_if(ops, array > 0) + _one_if(ops, array < 0)


def _as_divisor(ops: Any, array: Any) -> Any:
    return ops.where(_nonzero(ops, array) > 0.5, array, 1)


def _blurring(length: int, side: int) -> Array:
    """The matrix that blurs a row, past whose ends lie zeros."""
    weights = cv2.getGaussianKernel(side, 0).ravel()
    bands = (weight * np.eye(length, k=place - side // 2) for place, weight in enumerate(weights))
    return np.asarray(sum(bands), np.float32)
