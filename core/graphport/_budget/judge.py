"""Measuring a finished graph on inputs that the search has not seen."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphport._bundle.manifest import Measurement
from graphport._progress import track
from graphport._session import Session
from graphport.plugin._adapter import Adapter
from graphport.plugin._data import Check, Tensors
from graphport.plugin._precision import Meter

MOST_UNSEEN = 1000
_RESAMPLES = 400
_DIGITS = 3


class Judge:
    """``items`` are the user's inputs, or with ``examples`` the samples of verification's cases."""

    def __init__(
        self, meter: Meter, adapter: Adapter, items: Sequence[Any], fp32: Session, examples: bool
    ) -> None:
        self._meter = meter
        self._adapter = adapter
        self._items = items
        self._examples = examples
        # For each input, the truth without labels and then any from labels.
        self._truths: list[list[Any]] = []
        tallies = []
        for item in track(items):
            sample = self._sample(item, adapter)
            feeds = adapter.network_feed(sample)
            (outputs,) = fp32.run([feeds])
            truths = [meter.guess(outputs, feeds, sample)]
            if meter.labelled:
                truths.append(meter.label(item, sample))
            self._truths.append(truths)
            result = meter.read(outputs, feeds, sample)
            tallies.append([meter.tally(truth, result) for truth in truths])
        self._before = [meter.scorer(column) for column in zip(*tallies, strict=True)]
        self._once = np.ones(len(items))

    @property
    def before(self) -> float:
        """The FP32 model's score, which is 0 if there is nothing to score."""
        return float(np.nan_to_num(self._before[-1](self._once)))

    def can_show(self, max_drop: float) -> bool:
        """Whether there is enough to lose. If not, any model would pass."""
        return self.before > min(max_drop, 1)

    def measure(
        self, session: Session, backend: str, emulated: bool = False, adapter: Adapter | None = None
    ) -> Measurement:
        """``adapter`` is the graph's, where it prepares the inputs in another way."""
        meter, adapter, tallies = self._meter, adapter or self._adapter, []
        for item, truths in zip(track(self._items), self._truths, strict=True):
            sample = self._sample(item, adapter)
            result = adapter.interpret(session.run([adapter.feed(sample)])[0], sample)
            tallies.append([meter.tally(truth, result) for truth in truths])
        scorers = [meter.scorer(column) for column in zip(*tallies, strict=True)]
        before, after = self.before, scorers[-1](self._once)
        estimate = self._before[0](self._once) - scorers[0](self._once)

        interval = None
        if not self._examples:
            count = len(self._items)
            draws = np.random.default_rng(0).multinomial(count, self._once / count, _RESAMPLES)
            drops = [self._before[-1](times) - scorers[-1](times) for times in draws]
            low, high = np.nanpercentile(drops, [2.5, 97.5]).tolist()
            if meter.all_or_nothing:  # the share of faults that so many inputs can miss
                high = max(high, 100 * (1 - 0.025 ** (1 / count)))
            interval = (round(low, _DIGITS), round(high, _DIGITS))
        return Measurement(
            backend=backend,
            emulated=emulated,
            metric=meter.metric,
            basis="labels" if meter.labelled else "estimate" if meter.estimates else "outputs",
            before=round(before, _DIGITS),
            after=round(after, _DIGITS),
            drop=round(before - after, _DIGITS),
            interval=interval,
            inputs=len(self._items),
            estimate=round(estimate, _DIGITS)
            if meter.labelled and not math.isnan(estimate)
            else None,
        )

    def _sample(self, item: Any, adapter: Adapter) -> Tensors:
        sample: Tensors = item if self._examples else adapter.prepare(item)
        return sample


def describe(measured: Measurement) -> str:
    change = f"{measured.metric} {measured.before:.2f} to {measured.after:.2f}"
    basis = {
        "labels": "with labels",
        "estimate": "estimated without labels",
        "outputs": "against the FP32 outputs",
    }[measured.basis]
    sure = f"on {measured.inputs} built-in examples only"
    if measured.interval:
        low, high = measured.interval
        sure = f"95% within {low:.2f} to {high:.2f}, on {measured.inputs} inputs"
    return f"{change} {basis}: a drop of {measured.drop:.2f} ({sure})"


def as_check(measured: Measurement, max_drop: float) -> Check:
    return Check(
        name="budget with real rounding" if measured.emulated else "budget",
        backend=measured.backend,
        status="passed" if measured.drop <= max_drop else "failed",
        detail=f"{describe(measured)}, and {max_drop:g} is allowed",
    )
