"""What a graph with no known task has lost, in fidelity.

That is the percentage of an output's variance that the reduced model reproduces, for the worst
output. So one point is an RMS error of a tenth of the output's spread, or 20 dB. Scores that
share an output with far larger values, such as boxes in pixels, count as an output of their own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphport.plugin import Tensors

_KEPT_VALUES = 1 << 14
# An output that never changes has no spread, so a hundredth of its size counts as that.
_MIN_SPREAD = 0.01
_SMALLEST_SCORE_SPREAD = 1e-3
# Scores are told from the rest by whole rows of this many values, beside a peak of this height.
_SHORTEST_ROW, _FAR_LARGER = 16, 8

#: By output: its shape, some of its values, and the places and values of some of its scores.
_Truth = dict[str, tuple[tuple[int, ...], NDArray[Any], NDArray[Any], NDArray[Any]]]


class TensorMeter:
    metric = "fidelity"
    labelled = False
    estimates = False
    all_or_nothing = False

    def label(self, item: Any, sample: Tensors) -> None:
        """There are no labels."""

    def guess(self, outputs: Tensors, feeds: Tensors, sample: Tensors | None) -> _Truth:
        return {
            name: (each.shape, _subsample(each), *_scores(each)) for name, each in outputs.items()
        }

    def read(self, outputs: Tensors, feeds: Tensors, sample: Tensors | None) -> Tensors:
        return outputs

    def tally(self, truth: _Truth, result: Tensors) -> NDArray[Any]:
        rows = []
        for name, (shape, values, places, scores) in truth.items():
            given = result[name] if result[name].shape == shape else None
            rows.append(_sums(values, None if given is None else _subsample(given), 0))
            picked = None if given is None else np.ravel(given)[places]
            rows.append(_sums(scores, picked, _SMALLEST_SCORE_SPREAD))
        return np.array(rows, np.float64)

    def scorer(self, tallies: Sequence[NDArray[Any]]) -> Callable[[NDArray[Any]], float]:
        stacked = np.stack(tallies)
        return lambda times: 100 * max(1 - _worst_loss(np.tensordot(times, stacked, 1)), 0)

    def sensor(self, outputs: Tensors, feeds: Tensors) -> Callable[[Tensors], float]:
        truth = self.guess(outputs, feeds, None)
        return lambda others: _worst_loss(self.tally(truth, others))

    def unscored(self, expected: Tensors, actual: Tensors) -> dict[str, tuple[float, float, float]]:
        return {}

    def distance(self, expected: Tensors, actual: Tensors) -> float:
        return 0  # this task has tensors only, which the core compares


def _sums(values: NDArray[Any], given: NDArray[Any] | None, least_spread: float) -> list[Any]:
    """How many values, their sum, their squares' sum, the errors', and a floor for the spread."""
    if values.dtype.kind != "f":  # a whole number is right or wrong, as if it were 1 or -1
        wrong = values.size if given is None else np.count_nonzero(given != values)
        return [values.size, 0, values.size, wrong, 0]
    finite = np.isfinite(values)
    wanted = values[finite].astype(np.float64)
    error = np.nan if given is None else np.square(given[finite] - wanted).sum()
    power = wanted @ wanted
    floor = max(_MIN_SPREAD**2 * power, least_spread**2 * wanted.size)
    return [wanted.size, wanted.sum(), power, error if np.isfinite(error) else power + 1, floor]


def _worst_loss(sums: NDArray[Any]) -> float:
    count, total, power, error, floor = sums.T
    spread = np.maximum(power - total**2 / np.maximum(count, 1), floor)
    return float((error / np.maximum(spread, 1e-30)).max())


def _scores(array: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """The places and values of rows that stay between 0 and 1: the highest, and others."""
    marked = np.zeros(array.shape, bool)
    if array.dtype.kind == "f" and np.abs(array).max(initial=0) > _FAR_LARGER:
        inside = (array >= 0) & (array <= 1)
        for axis, length in enumerate(array.shape):
            if array.size >= _SHORTEST_ROW * length:
                marked |= inside.all(tuple(set(range(array.ndim)) - {axis}), keepdims=True)
    places, values = np.flatnonzero(marked), np.ravel(array)
    if places.size > _KEPT_VALUES:  # most are near 0, and a random few would miss the objects
        half = _KEPT_VALUES // 2
        highest = places[np.argpartition(values[places], -half)[-half:]]
        places = np.union1d(highest, _subsample(places)[:half])
    return places, values[places]


def _subsample(array: NDArray[Any]) -> NDArray[Any]:
    """The same places of any two arrays of one size."""
    values = np.ravel(array)
    if values.size <= _KEPT_VALUES:
        return values
    return values[np.random.default_rng(0).integers(values.size, size=_KEPT_VALUES)]
