"""From logits to labels on the host, and from the input's pixels to the original image's."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from graphport.plugin import Tensors
from graphport_vision._bilinear import neighbours
from graphport_vision._description import Array


def decide(planes: Iterable[Array], cut: float | None) -> tuple[Array, Array]:
    """The best label of each pixel, and its lead over the next. One plane competes with ``cut``."""
    rest = iter(planes)
    best = next(rest).copy()
    if cut is not None:
        return (best > cut).astype(np.int32), np.abs(best - cut)
    labels, second = np.zeros(best.shape, np.int32), np.full_like(best, -np.inf)
    for label, plane in enumerate(rest, 1):
        np.putmask(labels, plane > best, label)
        np.maximum(second, np.minimum(best, plane), out=second)
        np.maximum(best, plane, out=best)
    return labels, best - second


def unpadded(array: Array, sample: Tensors) -> Array:
    x1, y1, x2, y2 = sample["content"]
    return array[..., y1:y2, x1:x2]


def nearest(mask: Array, sample: Tensors, align_corners: bool) -> Array:
    """A mask of the input, at the original image's size."""
    rows, columns = (
        np.where(share < 0.5, before, after)
        for before, after, share in _to_original(sample, align_corners)
    )
    return unpadded(mask, sample).take(rows, 0).take(columns, 1)


def within_regions(mask: Array, sample: Tensors, align_corners: bool) -> Array:
    """The original's pixels whose four neighbours in a mask of the input have one label, from 0 up.

    A blend of their logits has that label too, so resizing and deciding can go in either order.
    """
    rows, columns = _to_original(sample, align_corners)
    content = unpadded(mask, sample)
    first, *others = (content.take(y, 0).take(x, 1) for y in rows[:2] for x in columns[:2])
    return np.asarray(np.all([first >= 0, *(other == first for other in others)], axis=0))


def _to_original(sample: Tensors, align_corners: bool) -> list[tuple[Array, Array, Array]]:
    x1, y1, x2, y2 = sample["content"].tolist()
    height, width = sample["original_size"].tolist()
    return [neighbours(y2 - y1, height, align_corners), neighbours(x2 - x1, width, align_corners)]
