"""The geometry of boxes: IoU, and rotation.

Upright boxes are [..., 4]: x1, y1, x2, y2. Rotated ones are [..., 5]: centre x, centre y, width,
height and a clockwise angle.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from graphport_onnx import Selection
from graphport_vision._description import Array
from graphport_vision._detection.description import Rotation
from graphport_vision._host_ops import ArrayOps, HostOps

_CORNERS = ((-0.5, -0.5), (0.5, -0.5), (0.5, 0.5), (-0.5, 0.5))
_TINY, _HUGE = 1e-6, 1e30


def is_rotated(boxes: Array) -> bool:
    return bool(boxes.shape[-1] == 5)


def columns(ops: ArrayOps, boxes: Any, count: int = 5) -> list[Any]:
    return [ops.part(boxes, place, place + 1) for place in range(count)]


def cos_and_sin(ops: ArrayOps, angles: Any) -> tuple[Any, Any]:
    return ops.sin(angles + math.pi / 2), ops.sin(angles)


def rotate(x: Any, y: Any, cos: Any, sin: Any) -> tuple[Any, Any]:
    return x * cos - y * sin, x * sin + y * cos


def canonical(ops: ArrayOps, boxes: Any, rule: Rotation) -> Any:
    """The same boxes, in the one of their forms that the model reports."""
    x, y, width, height, angle = columns(ops, boxes)
    if rule.longer_side_first:
        wide = height < width
        width, height = ops.where(wide, width, height), ops.where(wide, height, width)
        angle = ops.where(wide, angle, angle + math.pi / 2)
    if rule.lowest is not None:
        angle = angle - ops.floor((angle - rule.lowest) / math.pi) * math.pi
    return ops.join([x, y, width, height, angle])


def shared_area(ops: ArrayOps, first: list[Any], second: list[Any]) -> Any:
    """Of boxes given as their ``columns``, which broadcast against each other.

    Seen from the second box, the first one's outline is pressed into it. What that outline then
    encloses is the intersection. Sides that coincide need no special case.
    """
    own, other = cos_and_sin(ops, first[4]), cos_and_sin(ops, second[4])
    half_width, half_height = second[2] / 2, second[3] / 2
    points = []
    for along, across in _CORNERS:
        x, y = rotate(first[2] * along, first[3] * across, *own)
        x, y = rotate(first[0] - second[0] + x, first[1] - second[1] + y, other[0], other[1] * -1)
        points.append((x, y, ops.clip(y, half_height * -1, half_height)))

    def share(part: Any, whole: Any) -> Any:
        return ops.clip(part / ops.where(whole * whole < _TINY**2, _TINY, whole), 0, 1)

    area: Any = 0
    for (x0, y0, low), (x1, y1, high) in zip(points, points[1:] + points[:1], strict=True):
        start, end = (x0 + (x1 - x0) * share(y - y0, y1 - y0) for y in (low, high))
        left, right = (ops.clip(x, half_width * -1, half_width) for x in (start, end))
        # The pressed x stays, runs and stays again. This is its mean.
        running = share(left - start, end - start) + share(right - start, end - start)
        area = (right + (left - right) * running / 2) * (high - low) + area
    return area


def rotated_iou(boxes: Array, others: Array, grown: float = 0) -> Array:
    """IoU, with the leading axes broadcast. ``grown`` is added to every side."""
    first, second = (
        list(np.moveaxis(each.astype(np.float64) + np.array([0, 0, grown, grown, 0]), -1, 0))
        for each in (boxes, others)
    )
    shared = shared_area(_Exact(), first, second).clip(0)
    union = first[2] * first[3] + second[2] * second[3] - shared
    return np.asarray(shared / np.maximum(union, 1e-30))


def probiou(ops: ArrayOps, first: list[Any], second: list[Any]) -> Any:
    """One less the Hellinger distance of two boxes, each taken as a Gaussian (Llerena et al.).

    The boxes are given as their ``columns``, which broadcast against each other.
    """

    def covariance(box: list[Any]) -> list[Any]:
        along, across = box[2] * box[2] / 12, box[3] * box[3] / 12
        cos, sin = cos_and_sin(ops, box[4])
        spread = along - across
        return [across + spread * cos * cos, across + spread * sin * sin, spread * cos * sin]

    xx, yy, xy = (a + b for a, b in zip(covariance(first), covariance(second), strict=True))
    x, y = first[0] - second[0], first[1] - second[1]
    determinant = ops.clip(xx * yy - xy * xy, _TINY, _HUGE)
    apart = (yy * x * x + xx * y * y - xy * x * y * 2) / determinant
    areas = first[2] * first[3] * second[2] * second[3]
    unlike = ops.log(determinant * 36 / ops.clip(areas, _TINY, _HUGE))
    bhattacharyya = ops.clip(apart / 4 + unlike / 2, 0, _HUGE)
    return ops.sqrt(ops.clip(ops.exp(bhattacharyya * -1) * -1 + 1, 0, 1)) * -1 + 1


def nms_overlap(boxes: Array, others: Array, selection: Selection) -> Array:
    """What NMS holds against its threshold, with the leading axes broadcast."""
    if not selection.probiou:
        return box_iou(boxes, others, selection.extent_offset)
    first, second = (list(np.moveaxis(each.astype(np.float64), -1, 0)) for each in (boxes, others))
    return np.asarray(probiou(HostOps(), first, second))


class _Exact(HostOps):
    def where(self, condition: Array, chosen: Any, otherwise: Any) -> Array:
        return np.asarray(np.where(condition, chosen, otherwise))


def corners(boxes: Array) -> Array:
    """[N, 4, 2], clockwise."""
    x, y, width, height, angle = columns(HostOps(), boxes)
    along, across = np.array(_CORNERS, np.float32).T
    right, down = rotate(width * along, height * across, np.cos(angle), np.sin(angle))
    return np.stack([x + right, y + down], -1)


def outline(boxes: Array) -> Array:
    """[N, 8]: the upright box around each, and its reach in four more directions.

    They are the same for all forms of a box, such as with its sides swapped and a quarter turn.
    """
    points, directions = corners(boxes), np.radians([22.5, 45, 112.5, 135])
    reach = (points - boxes[:, None, :2]) @ np.stack([np.cos(directions), np.sin(directions)])
    return np.concatenate([points.min(1), points.max(1), reach.max(1)], 1)


def rescaled(boxes: Array, scale: Array, offset: Array, rule: Rotation) -> Array:
    """From the input's pixels to the original's. Where the two scales differ, as mmrotate does."""
    if rule.scaled_upright:
        return np.asarray((boxes - [*offset, 0, 0, 0]) / [*scale, *scale, 1], np.float32)
    (across, down), (cos, sin) = 1 / scale, cos_and_sin(HostOps(), boxes[:, 4])
    width = boxes[:, 2] * np.hypot(across * cos, down * sin)
    height = boxes[:, 3] * np.hypot(across * sin, down * cos)
    parts = [(boxes[:, :2] - offset) / scale, width, height, np.arctan2(across * sin, down * cos)]
    return np.column_stack(parts).astype(np.float32)


def box_iou(
    boxes: Array, others: Array, extent_offset: float = 0, crowds: Array | None = None
) -> Array:
    """IoU, with the leading axes broadcast. Crossed corners overlap nothing.

    Where one of ``others`` is a crowd, it is the share of the box that lies inside.
    """
    if is_rotated(boxes):
        return rotated_iou(boxes, others, extent_offset)

    def area(x1: Array, y1: Array, x2: Array, y2: Array) -> Array:
        width, height = x2 - x1 + extent_offset, y2 - y1 + extent_offset
        return np.asarray(np.maximum(width, 0) * np.maximum(height, 0))

    ours, theirs = (np.ascontiguousarray(np.moveaxis(each, -1, 0)) for each in (boxes, others))
    lows, highs = map(np.maximum, ours[:2], theirs[:2]), map(np.minimum, ours[2:], theirs[2:])
    shared = area(*lows, *highs)
    union = area(*ours) + area(*theirs) - shared
    whole = union if crowds is None else np.where(crowds, area(*ours), union)
    return np.asarray(shared / np.maximum(whole, np.finfo(np.float32).tiny))


def iou_matrix(boxes: Array, others: Array, crowds: Array | None = None) -> Array:
    """``box_iou`` of each box with each other one, in float64. NaN counts as no overlap."""
    first, second = boxes[..., :, None, :].astype(np.float64), others[..., None, :, :]
    return np.nan_to_num(box_iou(first, second, crowds=crowds))
