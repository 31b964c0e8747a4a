"""Decoding a top-down model's keypoints, on the host or in a graph, and comparing them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import cv2
import numpy as np

from graphport.plugin import Tensors
from graphport_vision._description import Array
from graphport_vision._host_ops import HostOps
from graphport_vision._pose.description import HEATMAPS, KEYPOINT_SCORES, KEYPOINTS, Codec

#: The cells (x, y) around a peak that refining it may read.
_AROUND = tuple((x, y) for x in range(-2, 3) for y in range(-2, 3) if abs(x) + abs(y) <= 2)
#: Values are kept within these before their logarithm is taken.
_LOGGED = {"dark": (1e-10, 1e30), "udp": (1e-3, 50.0)}
_EPSILON = float(np.finfo(np.float32).eps)

# As a share of the maps' peak. Two values that are each within tolerance can close this lead.
_TIE = 2e-4
_PIXEL_TOLERANCE, _SCORE_FLOOR = 0.05, 1e-6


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


class HostPeaks(HostOps):
    """Axes are the last ones, and places are floats."""

    def place_of_largest(self, array: Array) -> Array:
        return np.asarray(array.argmax(-1, keepdims=True), np.float32)

    def take(self, array: Array, places: Array) -> Array:
        return np.take_along_axis(array, places.astype(np.intp), -1)

    def turned(self, planes: Array) -> Array:
        return planes.swapaxes(2, 3)

    def log(self, array: Array) -> Array:
        return np.asarray(np.log(array))


def tie_tolerances(maps: Tensors, codec: Codec, leeway: float) -> dict[str, Array]:
    """How far rounding can move each keypoint [1, K, 2], in the input's pixels, and its score.

    Maps that agree within the tolerance can still differ in which cell is highest, in which
    neighbour is higher, and in where a nearly flat top lies.
    """
    tie = _TIE * leeway * max(float(np.abs(maps[name]).max()) for name in codec.maps)
    if codec.kind == "simcc":
        vectors = [maps[name] for name in codec.maps]
        cells = np.concatenate([_reach(v, np.arange(v.shape[2]), tie) for v in vectors], -1)
        lowest = np.minimum(*(vector.max(-1, keepdims=True) for vector in vectors))
        cells = np.where(np.abs(lowest) <= tie, np.inf, cells)
        scores = np.full(lowest.shape, tie)
    else:
        cells, scores = _in_heatmaps(maps[HEATMAPS], codec, tie)
    return {"room": cells * codec.cell, "score_room": scores[..., 0]}


def _reach(rows: Array, places: Array, tie: Array | float) -> Array:
    """How far from the highest value's place those lie that are tied with it."""
    tied = rows >= rows.max(-1, keepdims=True) - tie
    distances = np.abs(places - places[rows.argmax(-1)][..., None])
    return np.asarray((distances * tied).max(-1, keepdims=True), np.float64)


def _in_heatmaps(planes: Array, codec: Codec, tie: float) -> tuple[Array, Array]:
    ops, grid = HostPeaks(), planes.shape[2:]
    peaks = find_peaks(ops, planes, codec, grid)
    blurred_tie = tie * np.abs(peaks.gain) * np.ones_like(peaks.value)
    own_tie = blurred_tie if codec.kind == "megvii" else np.full_like(peaks.value, tie)
    y, x = np.indices(grid).reshape(2, -1)
    reach = np.concatenate([_reach(peaks.rows, places, own_tie) for places in (x, y)], -1)

    usual = refinement(ops, peaks, codec, grid)

    def moved(change: Array) -> Array:
        changed = replace(peaks, around=peaks.around + change)
        return np.asarray(np.abs(refinement(ops, changed, codec, grid) - usual))

    changes = [blurred_tie * one for one in np.eye(peaks.around.shape[-1], dtype=np.float32)]
    drift = np.sum([np.maximum(moved(change), moved(-change)) for change in changes], axis=0)
    # Newton's step from another cell may be of any length.
    stepped = codec.kind in ("dark", "udp")
    room = np.where(reach.any(-1, keepdims=True), np.inf if stepped else reach + 1, drift)
    # For a keypoint that it does not find, mmpose's UDP takes a step on another keypoint's map.
    unsure = (peaks.value if codec.kind == "udp" else np.abs(peaks.value)) <= own_tie
    return np.where(unsure, np.inf, room), own_tie / (255 if codec.kind == "megvii" else 1)


def compare_keypoints(
    expected: Tensors, actual: Tensors, scale: Array, names: tuple[str, ...]
) -> tuple[int, str | None]:
    """How many keypoints agree without a tie, and the first fault."""
    wanted, given = expected[KEYPOINTS], actual[KEYPOINTS]
    if wanted.shape != given.shape:
        return 0, f"the keypoints have shape {list(given.shape)}, not {list(wanted.shape)}"
    room = expected.get("room", np.zeros(wanted.shape))
    gaps = np.abs(given - wanted) * scale
    near = (gaps <= room + _PIXEL_TOLERANCE).all(-1)
    scores = expected[KEYPOINT_SCORES]
    score_room = expected.get("score_room", _TIE * np.abs(scores).max()) + _SCORE_FLOOR
    right = near & (np.abs(actual[KEYPOINT_SCORES] - scores) <= score_room)
    for row, index in np.argwhere(~right):
        ours, theirs = (
            "({:.2f}, {:.2f}) with score {:.4f}".format(
                *side[KEYPOINTS][row, index], side[KEYPOINT_SCORES][row, index]
            )
            for side in (actual, expected)
        )
        return 0, f"keypoint {names[index]} is at {ours}, and in the source at {theirs}"
    return int((gaps <= _PIXEL_TOLERANCE).all(-1).sum()), None
