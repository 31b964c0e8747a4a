"""The array operations of decoding and NMS, so that each is written once for host and graph.

``HostOps`` works on numpy's arrays, and ``GraphOps`` on a graph's tensors. Both kinds also have
+ - * / and <. An axis is the last one unless one is given.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

import cv2
import numpy as np

from graphport_vision._description import Array

Grid = tuple[int, int]


class ArrayOps(Protocol):
    def grid(self, feature_map: Any) -> Any:
        """The height and width of a map [B, C, H, W], in a form that the methods here take."""

    def cells(self, grid: Any) -> Any:
        """The (x, y) of each cell: [H x W, 1, 2]."""

    def split_levels(
        self, array: Any, grids: Sequence[Any], priors: Sequence[int]
    ) -> Sequence[Any]:
        """[B, N, C] as the rows of each level."""

    def neighbourhood_max(self, rows: Any, grid: Any, window: int) -> Any:
        """For a level's rows [B, N, C], the highest value in the square around each cell."""

    def kth_largest(self, array: Any, k: int, fill: float) -> Any:
        """Of each image's values [B, N, C], as [B, 1, 1]; ``fill`` if there are fewer."""

    def kth_of_each_class(self, array: Any, k: int, fill: float) -> Any:
        """The same for each class by itself, as [B, 1, C]."""

    def reshape(self, array: Any, shape: Sequence[int]) -> Any:
        """A 0 in the shape keeps that axis's length."""

    def channels_last(self, feature_map: Any) -> Any: ...
    def part(self, array: Any, start: int, end: int) -> Any: ...
    def join(self, arrays: Sequence[Any], axis: int = -1) -> Any: ...
    def dot(self, array: Any, weights: Array) -> Any: ...
    def clip(self, array: Any, low: Any, high: Any) -> Any: ...
    def largest(self, array: Any) -> Any: ...
    def where(self, condition: Any, chosen: Any, otherwise: Any) -> Any: ...
    def exp(self, array: Any) -> Any: ...
    def log(self, array: Any) -> Any: ...
    def sqrt(self, array: Any) -> Any: ...
    def sin(self, array: Any) -> Any: ...
    def floor(self, array: Any) -> Any: ...
    def sigmoid(self, array: Any) -> Any: ...
    def softmax(self, array: Any) -> Any: ...


class HostOps:
    def grid(self, feature_map: Array) -> Grid:
        return feature_map.shape[2], feature_map.shape[3]

    def cells(self, grid: Grid) -> Array:
        y, x = np.divmod(np.arange(grid[0] * grid[1]), grid[1])
        return np.stack([x, y], axis=1)[:, None].astype(np.float32)

    def split_levels(
        self, array: Array, grids: Sequence[Grid], priors: Sequence[int]
    ) -> list[Array]:
        ends = np.cumsum(
            [height * width * count for (height, width), count in zip(grids, priors, strict=True)]
        )
        if ends[-1] != array.shape[1]:
            raise ValueError(f"the levels should have {ends[-1]} rows, and have {array.shape[1]}")
        return np.split(array, ends[:-1], axis=1)

    def neighbourhood_max(self, rows: Array, grid: Grid, window: int) -> Array:
        planes = rows.reshape(len(rows), *grid, -1).transpose(0, 3, 1, 2)
        square = np.ones((window, window), np.uint8)
        pooled = np.array([[cv2.dilate(plane, square) for plane in image] for image in planes])
        return pooled.transpose(0, 2, 3, 1).reshape(rows.shape)

    def kth_largest(self, array: Array, k: int, fill: float) -> Array:
        # Most values are the fill, and numpy's partition crawls on ties.
        rows = [row[row > fill] for row in array.reshape(len(array), -1)]
        kth = [np.partition(row, -k)[-k] if row.size >= k else fill for row in rows]
        return np.array(kth, np.float32)[:, None, None]

    def kth_of_each_class(self, array: Array, k: int, fill: float) -> Array:
        columns = array.transpose(0, 2, 1).reshape(-1, array.shape[1])
        return self.kth_largest(columns, k, fill).reshape(len(array), 1, -1)

    def reshape(self, array: Array, shape: Sequence[int]) -> Array:
        return array.reshape([length or array.shape[axis] for axis, length in enumerate(shape)])

    def channels_last(self, feature_map: Array) -> Array:
        return feature_map.transpose(0, 2, 3, 1)

    def part(self, array: Array, start: int, end: int) -> Array:
        return array[..., start:end]

    def join(self, arrays: Sequence[Array], axis: int = -1) -> Array:
        return np.concatenate(arrays, axis=axis)

    def dot(self, array: Array, weights: Array) -> Array:
        return np.asarray(array @ weights)

    def clip(self, array: Array, low: Any, high: Any) -> Array:
        return np.asarray(np.clip(array, low, high))

    def largest(self, array: Array) -> Array:
        return np.asarray(array.max(axis=-1, keepdims=True))

    def where(self, condition: Array, chosen: Any, otherwise: Any) -> Array:
        return np.asarray(np.where(condition, chosen, otherwise), np.float32)

    def exp(self, array: Array) -> Array:
        with np.errstate(over="ignore"):
            return np.asarray(np.exp(array))

    def log(self, array: Array) -> Array:
        return np.asarray(np.log(array))

    def sqrt(self, array: Array) -> Array:
        return np.asarray(np.sqrt(array))

    def sin(self, array: Array) -> Array:
        return np.asarray(np.sin(array))

    def floor(self, array: Array) -> Array:
        return np.asarray(np.floor(array))

    def sigmoid(self, array: Array) -> Array:
        return np.asarray(1 / (1 + self.exp(-array)))

    def softmax(self, array: Array) -> Array:
        powers = np.exp(array - self.largest(array))
        return np.asarray(powers / powers.sum(axis=-1, keepdims=True))
