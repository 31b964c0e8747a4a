"""What a graph with no known task has lost, in fidelity.

That is the percentage of an output's variance that the reduced model reproduces, for the worst
output. So one point is an RMS error of a tenth of the output's spread, or 20 dB.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphport.plugin import Adapter, Request, Tensors
from graphport_vision._image_model import Array

_KEPT_VALUES = 1 << 14
# An output that never changes has no spread, so a hundredth of its size counts as that.
_LEAST_SPREAD = 0.01

_Truth = dict[str, tuple[tuple[int, ...], Array]]


class TensorMeter:
    metric = "fidelity"
    labelled = False
    estimates = False
    all_or_nothing = False

    def __init__(self, adapter: Adapter, request: Request) -> None:
        pass

    def label(self, item: Any, sample: Tensors) -> None:
        """There are no labels."""

    def guess(self, outputs: Tensors, feeds: Tensors, sample: Tensors | None) -> _Truth:
        return {name: (array.shape, _some(array)) for name, array in outputs.items()}

    def read(self, outputs: Tensors, feeds: Tensors, sample: Tensors | None) -> Tensors:
        return outputs

    def tally(self, truth: _Truth, result: Tensors) -> Array:
        """For each output: how many values, their sum, their squares' sum, and the errors'."""
        rows: list[list[Any]] = []
        for name, (shape, values) in truth.items():
            given = _some(result[name]) if result[name].shape == shape else None
            if values.dtype.kind != "f":  # a whole number is right or wrong, as if it were 1 or -1
                wrong = values.size if given is None else np.count_nonzero(given != values)
                rows.append([values.size, 0, values.size, wrong])
                continue
            finite = np.isfinite(values)
            wanted = values[finite].astype(np.float64)
            error = np.nan if given is None else np.square(given[finite] - wanted).sum()
            power = wanted @ wanted
            rows.append(
                [wanted.size, wanted.sum(), power, error if np.isfinite(error) else power + 1]
            )
        return np.array(rows, np.float64)

    def scorer(self, tallies: Sequence[Array]) -> Callable[[Array], float]:
        stacked = np.stack(tallies)
        return lambda times: 100 * max(1 - _worst_loss(np.tensordot(times, stacked, 1)), 0)

    def sensor(self, outputs: Tensors, feeds: Tensors) -> Callable[[Tensors], float]:
        truth = self.guess(outputs, feeds, None)
        return lambda others: _worst_loss(self.tally(truth, others))

    def distance(self, expected: Tensors, actual: Tensors) -> float:
        return 0  # this task has tensors only, which the core compares


def _worst_loss(sums: Array) -> float:
    count, total, power, error = sums.T
    spread = np.maximum(power - total**2 / np.maximum(count, 1), _LEAST_SPREAD**2 * power)
    return float((error / np.maximum(spread, 1e-30)).max())


def _some(array: Array) -> Array:
    """The same places of any two arrays of one size."""
    values = np.ravel(array)
    if values.size <= _KEPT_VALUES:
        return values
    return values[np.random.default_rng(0).integers(values.size, size=_KEPT_VALUES)]


meter = TensorMeter
