"""What calibration keeps of a tensor, and the ways to choose its range from that."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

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
# For equalizing: where zero may lie in the range, and how far a channel's own extremes count.
_ZERO_POINTS, _NONE = np.arange(1, 255, 4) / 255, np.zeros((1, 1))
_QUIETEST, _TRUST = 1 / 256, 0.85
_MIN_GAIN = 1.5


class Observed(NamedTuple):
    """One sample of a tensor. The first three are for each channel."""

    lows: NDArray[Any]
    highs: NDArray[Any]
    means: Any
    extremes: NDArray[Any]
    counts: NDArray[Any]


class Statistics:
    """``channels`` says that axis 1 holds a convolution's channels."""

    def __init__(self, channels: bool) -> None:
        self.low, self.high = 0.0, 0.0
        self._channels = channels
        self._lows: Any = 0
        self._highs: Any = 0
        self._sums: Any = 0
        self._counts = np.zeros(_BINS, np.float32)
        self._extremes = np.zeros(2)
        self._samples = 0

    @property
    def finite(self) -> bool:
        return bool(np.isfinite(self._extremes).all())

    @property
    def means(self) -> NDArray[Any]:
        """Of each channel."""
        return np.asarray(self._sums / self._samples)

    @property
    def channel_ends(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """The lowest and the highest value of each channel, with zero between them."""
        return self._lows, self._highs

    def observe(self, array: NDArray[Any]) -> Observed:
        """What ``add`` takes. This is the slow part, and it changes nothing."""
        values = np.ravel(array)
        planes = values.reshape(*(array.shape[:2] if self._channels else (1, 1)), -1)
        lows, highs = planes.min(2, initial=0).min(0), planes.max(2, initial=0).max(0)
        extremes = np.array([lows.min(), highs.max()], np.float32)
        stride = max(1, values.size // _COUNTED_VALUES)
        while math.gcd(stride, values.size or 1) > 1:  # or it could stay in one column
            stride += 1
        bins = values[::stride].view(np.uint32) >> _DROPPED_BITS
        counts = np.bincount(bins, minlength=_BINS).astype(np.float32) * stride
        np.add.at(counts, extremes.view(np.uint32) >> _DROPPED_BITS, 1)
        means = planes.mean(2).mean(0) if self._channels else 0
        return Observed(lows, highs, means, extremes, counts)

    def add(self, seen: Observed) -> None:
        self._lows = np.minimum(self._lows, seen.lows)
        self._highs = np.maximum(self._highs, seen.highs)
        low, high = seen.extremes.tolist()
        self.low, self.high = min(self.low, low), max(self.high, high)
        self._sums += seen.means
        self._extremes += seen.extremes
        self._counts += seen.counts
        self._samples += 1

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
        if method == "minmax":
            return low, high
        return _min_mse(values, counts, low, high, symmetric)

    def equalized(self, symmetric: bool, useful: Range) -> tuple[NDArray[Any], Range] | None:
        """A span for each channel and the range of the quotients, if that gains enough."""
        lows, highs = np.maximum(self._lows, useful[0]), np.minimum(self._highs, useful[1])
        below = np.array([[0.5]]) if symmetric else _ZERO_POINTS[:, None] if lows.any() else _NONE
        spans = np.maximum(highs / (1 - below), -lows / np.maximum(below, 1e-9))
        if not spans.any():
            return None
        widest = spans.max(1, keepdims=True)
        # A quiet channel may only have missed its object, so it gets the more room.
        spans = widest * np.maximum(spans / widest, _QUIETEST) ** _TRUST
        typical = np.exp(np.log(spans).mean(1))
        best = typical.argmin()
        whole = 2 * max(highs.max(), -lows.min()) if symmetric else highs.max() - lows.min()
        if typical[best] * _MIN_GAIN > whole:
            return None
        return spans[best].astype(np.float32), (-float(below[best, 0]), 1 - float(below[best, 0]))


def _min_mse(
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
