"""Verifying a network that enlarges its logits in steps, and recomputes the least certain points.

Rounding decides between points that are equally uncertain. Such a choice changes the cell itself,
and the cells that later steps interpolate from it. It changes nothing else.
"""

from __future__ import annotations

import math

import numpy as np

from graphport.plugin import Tensors
from graphport_vision._bilinear import resize
from graphport_vision._description import Array
from graphport_vision._metrics import subsample, subsample_stride
from graphport_vision._names import SCORES
from graphport_vision._segmentation.description import Segmenter

# The core's tolerance for tensors, which cannot leave cells out.
_TOLERANCE, _FLOOR = 1e-4, 1e-6
_KEPT_VALUES = 2**17


def record(model: Segmenter, inner: Tensors, scores: Array, tie: float) -> dict[str, Array]:
    """One side's choices, and an even sample of the scores [C, H, W] that they led to."""
    kept = {
        SCORES: subsample(scores, _KEPT_VALUES),
        "shape": np.array(scores.shape),
        "peak": np.maximum(scores.max(), -scores.min()),
        "tie": np.array(tie),
    }
    for doubts, points in model.choices:
        plane, chosen = inner[doubts][0, 0], inner[points][0]
        # Cells far below the cut need no value, and a bundle is much smaller without.
        relevant = plane >= _ranked(plane, 2 * chosen.size) - tie
        kept |= {doubts: np.where(relevant, plane, -np.inf), points: chosen}
    return kept


def possible_reach(model: Segmenter, side: Tensors) -> Array:
    """The pixels of the input that any way of breaking the ties could change."""
    reach = np.zeros((1, 1), bool)
    for doubts, points in model.choices:
        plane, count = side[doubts], side[points].size
        reach = _spread(reach, plane.shape, model)
        known = plane[~reach]
        # Each cell in reach may or may not take one of the places.
        safe = _ranked(known, count - int(reach.sum()) + 1) + side["tie"]
        hopeless = _ranked(known, count) - side["tie"]
        reach |= (plane <= safe) & (plane >= hopeless)
    return _spread(reach, side["shape"][1:], model)


def compare(
    model: Segmenter, expected: Tensors, actual: Tensors, leeway: float
) -> tuple[int, str | None]:
    """The choices may differ by ties, and the scores where those that do differ reach."""
    if not np.array_equal(expected["shape"], actual["shape"]):
        shapes = [side["shape"].tolist() for side in (actual, expected)]
        return 0, f"{SCORES} has shape {shapes[0]}, not {shapes[1]}"
    reach = np.zeros((1, 1), bool)
    for step, (doubts, points) in enumerate(model.choices, 1):
        plane = expected[doubts]
        reach = _spread(reach, plane.shape, model)
        wanted, given = (_marked(side[points], plane) for side in (expected, actual))
        if wanted.sum() != given.sum():
            return 0, f"step {step} refines {given.sum()} points, and the source {wanted.sum()}"
        least_taken = plane[given & ~reach].min(initial=np.inf)
        if plane[~given & ~reach].max(initial=-np.inf) > least_taken + expected["tie"]:
            others = np.count_nonzero(given & ~wanted)
            return 0, f"step {step} refines {others} other points, with no tie to explain it"
        # A point that both sides recompute no longer depends on what it held.
        reach = (reach | wanted | given) & ~(wanted & given)
    reached = _spread(reach, expected["shape"][1:], model).ravel()
    size = int(expected["shape"].prod())
    held = ~reached[np.arange(0, size, subsample_stride(size, _KEPT_VALUES)) % reached.size]
    gap = np.abs(expected[SCORES] - actual[SCORES])[held].max(initial=0)
    share = gap / (expected["peak"] + _FLOOR / _TOLERANCE)
    if not share <= _TOLERANCE * leeway:
        return 0, (
            f"{SCORES} is off by {share:.1e} of its largest absolute value, away from points with "
            "tied scores, "
            f"and {_TOLERANCE * leeway:.0e} is allowed"
        )
    return int(held.sum()), None


def _ranked(values: Array, place: int) -> float:
    """The value that is ``place``-th from the top, counted from 1."""
    if not 1 <= place <= values.size:
        return math.inf if place < 1 else -math.inf
    return float(np.partition(values, -place, axis=None)[-place])


def _marked(points: Array, plane: Array) -> Array:
    return np.isin(np.arange(plane.size), points).reshape(plane.shape)


def _spread(cells: Array, size: Array | tuple[int, ...], model: Segmenter) -> Array:
    (plane,) = resize([cells.astype(np.float32)], map(int, size), model.align_corners)
    return plane > 0
