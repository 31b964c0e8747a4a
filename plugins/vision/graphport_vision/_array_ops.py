"""What decoding and selection need of an array, so that each is written once.

``HostOps`` works on numpy's arrays, and ``GraphOps`` on a graph's tensors. Both kinds also have
+ - * / and <. An axis is the last one unless one is given.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from graphport_vision._image_model import Array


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
    def sin(self, array: Any) -> Any: ...
    def floor(self, array: Any) -> Any: ...
    def sigmoid(self, array: Any) -> Any: ...
    def softmax(self, array: Any) -> Any: ...
