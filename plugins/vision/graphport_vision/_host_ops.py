"""Array operations on the host."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphport_vision._image_model import Array


def cell_grid(height: int, width: int, anchors: int) -> Array:
    y, x = np.divmod(np.arange(height * width), width)
    return np.repeat(np.stack([x, y], axis=1), anchors, axis=0).astype(np.float32)


class HostOps:
    def rows(self, feature_map: Array, width: int) -> Array:
        return feature_map.transpose(0, 2, 3, 1).reshape(len(feature_map), -1, width)

    def cells(self, feature_map: Array, anchors: int) -> Array:
        return cell_grid(feature_map.shape[2], feature_map.shape[3], anchors)

    def split_last(self, array: Array, groups: int, width: int) -> Array:
        return array.reshape(*array.shape[:2], groups, width)

    def part(self, array: Array, start: int, end: int) -> Array:
        return array[..., start:end]

    def join(self, arrays: Sequence[Array], axis: int = -1) -> Array:
        return np.concatenate(arrays, axis=axis)

    def dot(self, array: Array, weights: Array) -> Array:
        return np.asarray(array @ weights)

    def sigmoid(self, array: Array) -> Array:
        with np.errstate(over="ignore"):  # the overflow gives the right answer, 0
            return np.asarray(1 / (1 + np.exp(-array)))

    def softmax(self, array: Array) -> Array:
        powers = np.exp(array - array.max(axis=-1, keepdims=True))
        return np.asarray(powers / powers.sum(axis=-1, keepdims=True))
