"""Bilinear resizing as PyTorch does it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from graphport_vision._description import Array


def resize(planes: Iterable[Array], size: Iterable[int], align_corners: bool) -> Iterator[Array]:
    """One plane at a time, since all at a photo's size can fill memory."""
    height, width = size
    for plane in planes:
        if plane.shape == (height, width):
            yield plane
            continue
        left, right, share = neighbours(plane.shape[1], width, align_corners)
        wide = plane.take(left, 1) * (1 - share) + plane.take(right, 1) * share
        above, below, share = neighbours(plane.shape[0], height, align_corners)
        yield wide[above] * (1 - share[:, None]) + wide[below] * share[:, None]


def neighbours(old: int, new: int, align_corners: bool) -> tuple[Array, Array, Array]:
    """For each new pixel: the old one before it, the one after, and the share of the latter."""
    steps = np.arange(new, dtype=np.float32)  # torch's type, and so its rounding errors
    if align_corners:
        places = steps * np.float32((old - 1) / max(new - 1, 1))
    else:
        places = np.maximum((steps + 0.5) * np.float32(old / new) - 0.5, 0)
    before = places.astype(np.intp)
    return before, np.minimum(before + 1, old - 1), places % 1
