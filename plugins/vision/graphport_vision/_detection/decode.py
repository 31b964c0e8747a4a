"""Decoding, written once for two kinds of arrays: numpy's on the host, and a graph's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from graphport_vision._detection.description import Decoding, Level
from graphport_vision._image_model import Array


class ArrayOps(Protocol):
    """What decoding needs beyond + - *. Axes are the last one unless one is given."""

    def rows(self, feature_map: Any, width: int) -> Any:
        """[B, anchors x width, H, W] as [B, H x W x anchors, width]."""

    def cells(self, feature_map: Any, anchors: int) -> Any:
        """The (x, y) of each row's cell: [H x W x anchors, 2]."""

    def split_last(self, array: Any, groups: int, width: int) -> Any:
        """[B, N, groups x width] as [B, N, groups, width]."""

    def part(self, array: Any, start: int, end: int) -> Any: ...
    def join(self, arrays: Sequence[Any], axis: int = -1) -> Any: ...
    def dot(self, array: Any, weights: Array) -> Any: ...
    def sigmoid(self, array: Any) -> Any: ...
    def softmax(self, array: Any) -> Any: ...


def decode(ops: ArrayOps, maps: Mapping[str, Any], decoding: Decoding) -> dict[str, Any]:
    """boxes [B, N, 4], scores [B, N, classes], and keypoints [B, N, P, 2] if there are any."""
    levels = [_decode_level(ops, maps, decoding, level) for level in decoding.levels]
    decoded = {name: ops.join([level[name] for level in levels], axis=1) for name in levels[0]}
    if decoding.keypoints:
        decoded["keypoints"] = ops.split_last(decoded["keypoints"], decoding.keypoints, 2)
    return decoded


def _decode_level(
    ops: ArrayOps, maps: Mapping[str, Any], decoding: Decoding, level: Level
) -> dict[str, Any]:
    points = (ops.cells(maps[level.scores], decoding.anchors) + decoding.offset) * level.stride

    distances = ops.rows(maps[level.boxes], 4 * decoding.bins)
    if decoding.bins > 1:
        weights = ops.softmax(ops.split_last(distances, 4, decoding.bins))
        distances = ops.dot(weights, np.arange(decoding.bins, dtype=np.float32))
    outward = np.array([-1, -1, 1, 1], np.float32) * level.stride
    boxes = distances * outward + ops.join([points, points])

    if decoding.activation == "sigmoid":
        scores = ops.sigmoid(ops.rows(maps[level.scores], decoding.classes))
    else:
        with_background = ops.softmax(ops.rows(maps[level.scores], decoding.classes + 1))
        scores = ops.part(with_background, 0, decoding.classes)

    decoded = {"boxes": boxes, "scores": scores}
    if level.keypoints:
        offsets = ops.rows(maps[level.keypoints], 2 * decoding.keypoints)
        decoded["keypoints"] = offsets * level.stride + ops.join([points] * decoding.keypoints)
    return decoded
