"""When a measured drop is enough to say that a model keeps its budget.

The constants were chosen by subsampling labelled images; see docs/explanation/accuracy.md.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

#: The metric, given how often each input counts.
Scorer = Callable[["NDArray[Any]"], float]
#: The drop's interval may reach this many points past the budget.
MARGIN = 1.0
#: The fewest inputs to measure a task's metric on, and the fewest of those that must hold something
#: to find. A comparison of outputs draws on every value, and needs fewer.
FEWEST_FOR_A_METRIC, FEWEST_WITH_OBJECTS, FEWEST_FOR_OUTPUTS = 30, 12, 8
#: With fewer, a model that needs no calibration may use this share of its budget.
_SHARE_ON_FEW = 0.25
_RESAMPLES, _RISK = 400, 0.025


@dataclass(frozen=True)
class Drop:
    #: With the correction.
    value: float
    correction: float
    interval: tuple[float, float]


def estimate_drop(
    before: Scorer, after: Scorer, count: int, candidates: int, all_or_nothing: bool
) -> Drop:
    """From a paired bootstrap over ``count`` inputs, on which so many candidates were measured."""
    once = np.ones(count)
    drop = before(once) - after(once)
    draws = np.random.default_rng(0).multinomial(count, once / count, _RESAMPLES)
    drops = np.array([before(times) - after(times) for times in draws])
    # The bootstrap's spread is too small on few inputs, which Student's t makes up for.
    error = float(np.nanstd(drops)) * math.sqrt(count / max(count - 1, 1))
    risk = _RISK / candidates
    reach = error * _student(1 - risk, max(count - 1, 1))
    low, high = np.nanquantile(drops, [risk, 1 - risk]).tolist()
    low, high = min(low, drop - reach), max(high, drop + reach)
    if all_or_nothing:  # the share of wrong answers that so many inputs can all miss
        high = max(high, 100 * (1 - _RISK ** (1 / count)))
    # How far the luckiest of so many measurements is expected to lie from its true value (Blom).
    correction = error * NormalDist().inv_cdf((candidates - 0.375) / (candidates + 0.25))
    return Drop(drop + correction, correction, (low, high))


def fewest_answers(max_drop: float) -> int:
    """How many answers that are simply right or wrong it takes, even if none of them changes."""
    return math.ceil(math.log(_RISK) / math.log1p(-min(max_drop + MARGIN, 99) / 100))


def needed_budget(drop: float, interval: tuple[float, float] | None, enough: bool) -> float:
    """The smallest budget that the measurement keeps. ``enough`` is about the number of inputs."""
    needed = drop if enough else max(drop, drop / _SHARE_ON_FEW)
    return max(needed, interval[1] - MARGIN) if interval and enough else needed


def _student(probability: float, freedom: int) -> float:
    """The quantile, by Fisher's expansion."""
    z = NormalDist().inv_cdf(probability)
    return z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)
