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


class Signature:
    """What is compared of a feed. One that is laid out like an image also has near copies."""

    def __init__(self, feed: Tensors) -> None:
        digest = hashlib.sha256()
        parts = [np.zeros((2, 0), np.float32)]
        for _, array in sorted(feed.items()):
            digest.update(np.ascontiguousarray(array).data)
            long = [axis for axis, length in enumerate(array.shape) if length > _CELLS]
            if array.ndim == 4 and len(long) == 2:
                parts.append(_thumbnails(array, *long))
        self.digest = digest.digest()
        #: As it is, and mirrored. Empty for no image.
        self.thumbnails = np.concatenate(parts, 1, dtype=np.float32)


class CopyDetector:
    """The feeds that were added."""

    def __init__(self) -> None:
        self._digests: set[bytes] = set()
        self._thumbnails: dict[int, list[NDArray[Any]]] = {}

    def __contains__(self, feed: Signature) -> bool:
        if feed.digest in self._digests:
            return True
        size = feed.thumbnails.shape[1]
        if not (size and size in self._thumbnails):
            return False
        known = np.array(self._thumbnails[size])
        return any(np.abs(known - each).max(1).min() < _SAME_CELL for each in feed.thumbnails)

    def add(self, feed: Signature) -> None:
        self._digests.add(feed.digest)
        own = feed.thumbnails[0]
        self._thumbnails.setdefault(own.size, []).append(own)

    def is_new(self, feed: Signature) -> bool:
        """Adds it if so."""
        if feed in self:
            return False
        self.add(feed)
        return True


def _thumbnails(image: NDArray[Any], down: int, across: int) -> NDArray[Any]:
    """The means of a coarse grid, whatever the brightness and the contrast; then its mirror's."""
    rows = _means(image, down)
    grids = (_means(each, across) for each in (rows, np.flip(rows, across)))
    return np.stack([np.ravel(cells - cells.mean()) / (cells.std() or 1) for cells in grids])


def _means(array: NDArray[Any], axis: int) -> NDArray[Any]:
    edges = np.linspace(0, array.shape[axis], _CELLS + 1).astype(int)
    bands = np.split(array, edges[1:-1], axis)
    return np.stack([band.mean(axis, np.float32) for band in bands], axis)
