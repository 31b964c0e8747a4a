"""Telling copies of one input. They count once, and never lie on both sides of a split."""

from __future__ import annotations

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphport.plugin import Tensors

_CELLS = 16
#: In standard deviations of a thumbnail. Noise, compression and resizing move no cell this far,
#: and an object that fills a tenth of a cell in strong contrast does.
_SAME_CELL = 0.35


class CopyDetector:
    """Feeds that were added. One that is laid out like an image also has near copies."""

    def __init__(self) -> None:
        self._digests: set[bytes] = set()
        self._thumbnails: dict[int, list[NDArray[Any]]] = {}

    def __contains__(self, feed: Tensors) -> bool:
        if _digest(feed) in self._digests:
            return True
        own = _thumbnail(feed)
        if not (own.size and own.size in self._thumbnails):
            return False
        known, mirrored = np.array(self._thumbnails[own.size]), _thumbnail(feed, mirrored=True)
        return any(np.abs(known - each).max(1).min() < _SAME_CELL for each in (own, mirrored))

    def add(self, feed: Tensors) -> None:
        self._digests.add(_digest(feed))
        own = _thumbnail(feed)
        self._thumbnails.setdefault(own.size, []).append(own)

    def is_new(self, feed: Tensors) -> bool:
        """Adds it if so."""
        if feed in self:
            return False
        self.add(feed)
        return True


def _digest(feed: Tensors) -> bytes:
    digest = hashlib.sha256()
    for name in sorted(feed):
        digest.update(feed[name].tobytes())
    return digest.digest()


def _thumbnail(feed: Tensors, mirrored: bool = False) -> NDArray[Any]:
    """The means of a coarse grid, whatever the brightness and the contrast. Empty for no image."""
    parts: list[NDArray[Any]] = [np.zeros(0, np.float32)]
    for _, array in sorted(feed.items()):
        long = [axis for axis, length in enumerate(array.shape) if length > _CELLS]
        if array.ndim == 4 and len(long) == 2:
            cells: NDArray[Any] = (np.flip(array, long[1]) if mirrored else array).astype(
                np.float32
            )
            for axis in long:
                edges = np.linspace(0, cells.shape[axis], _CELLS + 1).astype(int)
                widths = np.diff(edges).reshape(-1, *[1] * (3 - axis))
                cells = np.add.reduceat(cells, edges[:-1], axis) / widths
            parts.append(np.ravel(cells - cells.mean()) / (cells.std() or 1))
    return np.concatenate(parts, dtype=np.float32)
