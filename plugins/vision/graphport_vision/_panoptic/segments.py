"""Comparing and drawing segments."""

from __future__ import annotations

import numpy as np
from PIL import Image

from graphport.plugin import Tensors
from graphport_vision._drawing import Pen, colour_of
from graphport_vision._image_model import Array
from graphport_vision._panoptic.result import Segments

#: Rounding moves pixels at which two masks are tied.
DIFFERING_SHARE, _DIFFERING_PIXELS = 2e-4, 2


def record_of(result: Segments, tied: bool) -> dict[str, Array]:
    return {"segments": result.mask, "segment_labels": result.labels, "tied": np.array(tied)}


def meetings(first: Array, second: Array, rows: int, columns: int) -> Array:
    """How many pixels each segment of one mask shares with each of another. The last is none."""
    pairs = first.ravel().astype(np.int64) % (rows + 1) * (columns + 1) + second.ravel() % (
        columns + 1
    )
    return np.bincount(pairs, minlength=(rows + 1) * (columns + 1)).reshape(rows + 1, columns + 1)


def differing_pixels(expected: Tensors, actual: Tensors) -> int:
    """Those outside the pairs of one class that share the most with each other."""
    wanted, given = (np.append(side["segment_labels"], -1) for side in (expected, actual))
    shared = meetings(expected["segments"], actual["segments"], len(wanted) - 1, len(given) - 1)
    shared *= wanted[:, None] == given
    return int(expected["segments"].size - min(shared.max(0).sum(), shared.max(1).sum()))


def compare_segments(
    expected: Tensors, actual: Tensors, share: float = DIFFERING_SHARE
) -> tuple[int, str | None]:
    wanted, given = expected["segments"], actual["segments"]
    if wanted.shape != given.shape:
        return 0, f"the mask has shape {list(given.shape)}, not {list(wanted.shape)}"
    differing = differing_pixels(expected, actual)
    if differing <= _DIFFERING_PIXELS + share * wanted.size:
        return len(expected["segment_labels"]), None
    if expected["tied"] or actual["tied"]:
        return 0, None
    return 0, f"{differing} of {wanted.size} pixels lie in other segments than in the source"


def draw_segments(picture: Image.Image, result: Segments) -> None:
    colours = np.array([*map(colour_of, range(len(result))), (0, 0, 0)], np.uint8)
    picture.paste(Image.blend(picture, Image.fromarray(colours[result.mask]), 0.5))
    pen = Pen(picture)
    for index, name in enumerate(result.names):
        rows, columns = np.nonzero(result.mask == index)
        row = rows[len(rows) // 2]  # the middle of its middle row, which lies inside it
        pen.caption(float(np.median(columns[rows == row])), float(row), name, colour_of(index))
