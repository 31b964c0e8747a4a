"""What calibration keeps of a tensor, and the ways to choose its range from that."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Range = tuple[float, float]

# A bin is a float32's sign, exponent and first five bits. So no range need be known beforehand,
# and one pass of fixed memory serves every method.
_DROPPED_BITS = 18
_BINS = 1 << (32 - _DROPPED_BITS)
_COUNTED_VALUES = 1 << 15
_TAIL = 1e-5
_SHRINKINGS = np.geomspace(1, 1 / 16, 25)


class Statistics:
    def __init__(self) -> None:
        self.low, self.high = 0.0, 0.0
        self._counts = np.zeros(_BINS, np.float32)
        self._extremes = np.zeros(2)
        self._samples = 0

    @property
    def finite(self) -> bool:
        return bool(np.isfinite(self._extremes).all())

    def add(self, array: NDArray[Any]) -> None:
        values = np.ravel(array)
        extremes = np.array([values.min(initial=0), values.max(initial=0)], np.float32)
        self.low, self.high = min(self.low, float(extremes[0])), max(self.high, float(extremes[1]))
        self._extremes += extremes
        self._samples += 1
        stride = max(1, values.size // _COUNTED_VALUES)
        while math.gcd(stride, values.size or 1) > 1:  # or it could stay in one column
            stride += 1
        for some, weight in ((values[::stride], stride), (extremes, 1)):
            bins = np.ascontiguousarray(some).view(np.uint32) >> _DROPPED_BITS
            self._counts += weight * np.bincount(bins, minlength=_BINS)

    def range(self, method: str, symmetric: bool, useful: Range) -> Range:
        """``useful`` is where a value makes a difference to the layers that read it."""
        low, high = max(self.low, useful[0]), min(self.high, useful[1])
        bins = np.flatnonzero(self._counts).astype(np.uint32)
        middles = ((bins << _DROPPED_BITS) | np.uint32(1 << _DROPPED_BITS - 1)).view(np.float32)
        order = np.argsort(middles)
        values = middles[order].astype(np.float64).clip(low, high)
        counts = self._counts[bins[order]].astype(np.float64)
        if method == "mean-max":
            usual = (self._extremes / self._samples).clip(low, high)
            return float(usual[0]), float(usual[1])
        if method == "percentile":
            ends = np.searchsorted(counts.cumsum() / counts.sum(), [_TAIL, 1 - _TAIL])
            return min(float(values[ends[0]]), 0), max(float(values[ends[1]]), 0)
        if method == "mse":
            return _least_error(values, counts, low, high, symmetric)
        return low, high


def _least_error(
    values: NDArray[Any], counts: NDArray[Any], low: float, high: float, symmetric: bool
) -> Range:
    """Clipping costs the square of what is cut, and rounding a twelfth of the step's square."""
    lows, highs = low * _SHRINKINGS[:, None], high * _SHRINKINGS[None, :]
    cut_below = np.maximum(lows - values, 0) ** 2 @ counts
    cut_above = np.maximum(values - highs.T, 0) ** 2 @ counts
    step = (2 * np.maximum(-lows, highs) if symmetric else highs - lows) / 255
    rounded = counts[np.abs(values) > 1e-30].sum()  # zero is exact
    errors = cut_below[:, None] + cut_above[None, :] + rounded * step**2 / 12
    row, column = np.unravel_index(errors.argmin(), errors.shape)
    return float(lows[row, 0]), float(highs[0, column])
