"""Decoding boxes and scores, and the pre-NMS filter, on the host or in a graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from graphport_onnx import Admission
from graphport_vision._detection.boxes import columns, cos_and_sin, rotate
from graphport_vision._detection.description import Decoding, Level
from graphport_vision._host_ops import ArrayOps, HostOps
from graphport_vision._names import KEYPOINT_SCORES, MASK_COEFFICIENTS, ROW_PREFIX, TEXTS

#: The score of what is not admitted, and a value between that and any threshold.
DROPPED, NOT_DROPPED = -2.0, -1.5
_SMALLEST_FACTOR = 1e-30
_END = 2**31 - 1


def decoded_shapes(decoding: Decoding) -> dict[str, tuple[int | str, ...]]:
    """The tensors that ``decode`` gives, each with its shape after [B, N]."""
    classes = TEXTS if decoding.varying_classes else decoding.classes
    shapes: dict[str, tuple[int | str, ...]] = {"boxes": (5 if decoding.rotation else 4,)}
    shapes["scores"] = (classes,)
    if decoding.keypoints:
        shapes["keypoints"] = (decoding.keypoints, 2)
    if decoding.keypoint_scores:
        shapes[KEYPOINT_SCORES] = (decoding.keypoints,)
    if decoding.keep_factors:
        shapes["factors"] = (1,)
    if decoding.masks and decoding.masks.coefficients:
        shapes[MASK_COEFFICIENTS] = (decoding.masks.coefficients,)
    return shapes


def decode(
    ops: ArrayOps,
    maps: Mapping[str, Any],
    decoding: Decoding,
    corner: Any,
    cells: Sequence[Any] = (),
) -> dict[str, Any]:
    """``corner`` is the input's (width, height, width, height), as floats.

    ``cells`` gives each level's (x, y), where its maps hold only some cells.
    """
    if decoding.rows:
        return {name: maps[ROW_PREFIX + name] for name in ("boxes", "scores", *decoding.extras)}
    cells = cells or [ops.cells(ops.grid(maps[level.scores])) for level in decoding.levels]
    levels = [
        _decode_level(ops, maps, decoding, level, places)
        for level, places in zip(decoding.levels, cells, strict=True)
    ]
    decoded = {
        name: ops.join([each[name] for each in levels], axis=1) for name in decoded_shapes(decoding)
    }
    if decoding.clip_margin is not None:
        boxes = decoded["boxes"]
        last = corner - decoding.clip_margin
        if decoding.rotation:
            last = last[:2] if isinstance(last, np.ndarray) else ops.part(last, 0, 2)
            centres = ops.clip(ops.part(boxes, 0, 2), 0, last)
            decoded["boxes"] = ops.join([centres, ops.part(boxes, 2, 5)])
        else:
            decoded["boxes"] = ops.clip(boxes, 0, last)
    return decoded


def _decode_level(
    ops: ArrayOps, maps: Mapping[str, Any], decoding: Decoding, level: Level, cells: Any
) -> dict[str, Any]:
    priors = np.array(level.priors, np.float32)
    centres = cells * level.stride + priors[:, :2]
    sizes = priors[:, 2:]

    def rows(name: str, width: int) -> Any:
        """[B, H x W x priors, width]."""
        return ops.reshape(ops.channels_last(maps[name]), [0, -1, width])

    def by_prior(array: Any, width: int) -> Any:
        """[B, H x W, priors, width], against which the priors broadcast."""
        return ops.reshape(array, [0, -1, len(priors), width])

    width = 5 if decoding.rotation else 4
    values = rows(level.boxes, decoding.bins if decoding.bins > 1 else width)
    if decoding.bins > 1:
        values = ops.dot(ops.softmax(values), np.arange(decoding.bins, dtype=np.float32)[:, None])
    make = partial(_rotated_boxes, cells) if decoding.rotation else _boxes
    boxes = make(ops, by_prior(values, width), centres, sizes, level, decoding)
    decoded = {"boxes": ops.reshape(boxes, [0, -1, width])}

    if decoding.activation == "softmax":
        scores = ops.part(
            ops.softmax(rows(level.scores, decoding.classes + 1)), 0, decoding.classes
        )
    else:
        if decoding.varying_classes:  # such a model has one prior for each cell
            column = ops.reshape(maps[level.scores], [0, 0, -1, 1])
            scores = ops.reshape(ops.channels_last(column), [0, 0, -1])
        else:
            scores = rows(level.scores, decoding.classes)
        scores = ops.sigmoid(scores) if decoding.activation == "sigmoid" else scores
    if level.factors:
        decoded["factors"] = ops.sigmoid(rows(level.factors, 1))
        scores = scores * decoded["factors"]
    if level.keypoints:
        count = decoding.keypoints
        offsets = by_prior(ops.channels_last(maps[level.keypoints]), 2 * count)
        # The centres are repeated, as broadcasting over an axis of two is slow.
        points = offsets * np.tile(sizes, count) + ops.join([centres] * count)
        decoded["keypoints"] = ops.reshape(points, [0, -1, count, 2])
    if level.keypoint_scores:
        decoded[KEYPOINT_SCORES] = ops.sigmoid(rows(level.keypoint_scores, decoding.keypoints))
    if decoding.masks and decoding.masks.coefficients and level.mask_coefficients:
        decoded[MASK_COEFFICIENTS] = rows(level.mask_coefficients, decoding.masks.coefficients)
    return decoded | {"scores": scores}


def _boxes(
    ops: ArrayOps, values: Any, centres: Any, sizes: Any, level: Level, decoding: Decoding
) -> Any:
    def exp(logarithms: Any) -> Any:
        limit = decoding.log_limit
        return ops.exp(logarithms if limit is None else ops.clip(logarithms, -limit, limit))

    if decoding.stds != (1, 1, 1, 1) or any(decoding.means):
        values = values * np.array(decoding.stds, np.float32) + np.array(decoding.means, np.float32)
    if decoding.coder == "corners":
        return values * np.hstack([sizes, sizes])
    if decoding.coder in ("distance", "log-distance"):
        distances = values if decoding.coder == "distance" else exp(values)
        return distances * np.hstack([-sizes, sizes]) + ops.join([centres, centres])

    stride, shift, extent = level.stride, ops.part(values, 0, 2), ops.part(values, 2, 4)
    if decoding.coder == "yolov5":
        doubled = ops.sigmoid(extent) * 2
        shift, extent = (ops.sigmoid(shift) - 0.5) * (2 * stride), doubled * doubled
    elif decoding.coder == "yolov3":
        shift, extent = (ops.sigmoid(shift) - 0.5) * stride, exp(extent)
    else:
        shift, extent = shift * sizes, extent if decoding.coder == "size" else exp(extent)
    middle, half = shift + centres, extent * (sizes / 2)
    return ops.join([middle - half, middle + half])


def _rotated_boxes(
    cells: Any,
    ops: ArrayOps,
    values: Any,
    centres: Any,
    sizes: Any,
    level: Level,
    decoding: Decoding,
) -> Any:
    """The upright box around the origin, turned and then moved to its cell."""
    rule = decoding.rotation
    assert rule
    own = _prior_angles(ops, level, cells, rule.tall_prior)
    angle = ops.part(values, 4, 5) * rule.scale + (own + rule.shift)
    upright = _boxes(ops, ops.part(values, 0, 4), np.zeros_like(sizes), sizes, level, decoding)
    low, high = ops.part(upright, 0, 2), ops.part(upright, 2, 4)
    if decoding.coder == "distance":
        cos, sin = cos_and_sin(ops, angle)
    else:
        of_priors = HostOps() if isinstance(own, np.ndarray) else ops
        cos, sin = cos_and_sin(of_priors, own * float(rule.along_prior))
    x, y = columns(ops, (low + high) / 2, 2)
    return ops.join([ops.join(rotate(x, y, cos, sin)) + centres, high - low, angle])


def _prior_angles(ops: ArrayOps, level: Level, cells: Any, tall: float) -> Any:
    if not level.corners:
        return np.array(level.angles or [0] * len(level.priors), np.float32)[:, None]
    ops = HostOps() if isinstance(cells, np.ndarray) else ops
    corners, shifts = np.array(level.corners, np.float32), cells * level.stride
    width, height = columns(ops, (shifts + corners[:, 2:]) - (shifts + corners[:, :2]), 2)
    return ops.where(height < width, 0.0, tall)


def pre_nms_filter(
    ops: ArrayOps,
    decoded: Mapping[str, Any],
    decoding: Decoding,
    grids: Sequence[Any],
    rules: Admission,
    threshold: Any,
    slack: float = 0,
) -> Any:
    """The scores [B, N, C], with ``DROPPED`` for what the rules or the threshold leave out.

    ``slack`` moves every limit down by that much, which shows what only just passes or fails.
    """
    scores = ranks = decoded["scores"]
    priors = [len(level.priors) for level in decoding.levels]

    def eased(limit: Any) -> Any:
        return limit - slack if slack else limit

    def without(values: Any, measure: Any, limit: Any) -> Any:
        return ops.where(measure < eased(limit), DROPPED, values)

    def best_of(values: Any, limit: int) -> Any:
        ranked = ops.largest(values) if rules.limit_boxes else values
        return without(values, ranked, ops.kth_largest(ranked, limit, DROPPED))

    if rules.drop_last_class:
        last = ops.part(scores, -1, _END) * 0 + DROPPED
        scores = ranks = ops.join([ops.part(scores, 0, -1), last])
    if rules.before_factor and "factors" in decoded:
        ranks = scores / ops.clip(decoded["factors"], _SMALLEST_FACTOR, 1)
    if rules.factor_threshold is not None:
        ranks = without(ranks, decoded["factors"], rules.factor_threshold)
    if rules.best_class_only:
        ranks = without(ranks, scores, ops.largest(scores))
    if rules.peak_window > 1:
        levels = zip(ops.split_levels(scores, grids, priors), grids, strict=True)
        peaks = [ops.neighbourhood_max(rows, grid, rules.peak_window) for rows, grid in levels]
        ranks = without(ranks, scores, ops.join(peaks, axis=1))
    ranks = ops.where(eased(threshold) < ranks, ranks, DROPPED)
    if rules.limit and rules.limit_per_class:
        ranks = without(ranks, ranks, ops.kth_of_each_class(ranks, rules.limit, DROPPED))
    elif rules.limit and rules.limit_per_level:
        ranks = ops.join(
            [best_of(rows, rules.limit) for rows in ops.split_levels(ranks, grids, priors)], axis=1
        )
    elif rules.limit:
        ranks = best_of(ranks, rules.limit)
    if rules.drop_empty_boxes:
        far = ops.part(decoded["boxes"], 2, 4)
        crossing = far * -1 if decoding.rotation else ops.part(decoded["boxes"], 0, 2) - far
        ranks = ops.where(ops.largest(crossing) < slack, ranks, DROPPED)
    return ops.where(ranks < NOT_DROPPED, DROPPED, scores)
