"""Measuring what a model has lost against FP32, on a holdout that calibration has not seen."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphport import VerificationError
from graphport.plugin import (
    Adapter,
    Check,
    Measurement,
    Meter,
    RequestError,
    Session,
    Tensors,
    in_parallel,
    track,
)
from graphport_quantize import _statistics
from graphport_quantize._statistics import estimate_drop

__all__ = [
    "BUDGET_CHECK",
    "MOST_IN_HOLDOUT",
    "AccuracyEvaluator",
    "as_check",
    "describe",
    "estimate_drop",
]

#: The name of the check in the manifest.
BUDGET_CHECK = "budget"
MOST_IN_HOLDOUT = 1000
#: With a third of them for calibration.
USUALLY_ENOUGH = 64
#: An input has something to find if its own score is this share of the score of all.
_TELLING_SHARE = 0.1
_DIGITS = 3


class AccuracyEvaluator:
    """Scores the FP32 network once, and then other models beside it.

    Args:
        meter: The task's metric.
        adapter: Prepares the inputs.
        items: The holdout.
        fp32: Runs the raw FP32 network.
        examples: Whether the items are the samples of verification's cases, not the user's inputs.
        max_drop: The budget, in points of the metric.
    """

    def __init__(
        self,
        meter: Meter,
        adapter: Adapter,
        items: Sequence[Any],
        fp32: Session,
        examples: bool,
        max_drop: float,
    ) -> None:
        self._meter = meter
        self._adapter = adapter
        self._items = items
        self._examples = examples
        self._max_drop = max_drop
        self._fewest = (
            _statistics.FEWEST_FOR_A_METRIC if meter.estimates else _statistics.FEWEST_FOR_OUTPUTS
        )
        self._fewest_telling = min(self._fewest, _statistics.FEWEST_WITH_OBJECTS)
        if meter.all_or_nothing:
            self._fewest = max(self._fewest, _statistics.fewest_answers(max_drop))

        def score(item: Any) -> tuple[list[Any], list[Any]]:
            sample = self._sample(item, adapter)
            feeds = adapter.network_feed(sample)
            (outputs,) = fp32.run([feeds])
            truths = [meter.guess(outputs, feeds, sample)]
            if meter.labelled:
                truths.append(meter.label(item, sample))
            result = meter.read(outputs, feeds, sample)
            return truths, [meter.tally(truth, result) for truth in truths]

        scored = list(in_parallel(score, track(items)))
        # For each input, the truth without labels and then any from labels.
        self._truths, tallies = [each[0] for each in scored], [each[1] for each in scored]
        columns = zip(*tallies, strict=True)
        self._before = [_remembering(meter.scorer(column)) for column in columns]
        self._once = np.ones(len(items))
        alone = (meter.scorer(row[-1:])(np.ones(1)) for row in tallies)
        self._telling = sum(score > _TELLING_SHARE * self.before for score in alone)

    @property
    def before(self) -> float:
        """The FP32 model's score, which is 0 if there is nothing to score."""
        return float(np.nan_to_num(self._before[-1](self._once)))

    @property
    def enough(self) -> bool:
        """Whether there are enough inputs for an interval that can be trusted."""
        many = len(self._items) >= self._fewest and self._telling >= self._fewest_telling
        return many and not self._examples

    def require_evidence(self, calibrated: bool) -> None:
        """Refuse inputs on which any model would pass. A calibrated one needs ``enough``."""
        meter, noun, count = self._meter, self._adapter.item_name, len(self._items)
        unchecked = "--no-verify converts without measuring the loss."
        if not self.before > min(self._max_drop, 1):
            if meter.labelled:
                raise RequestError(
                    f"The FP32 model's {meter.metric} on the holdout is {self.before:.1f}, "
                    "so these labels cannot show a loss.",
                    "Give annotations that belong to the inputs and to the model, or none.",
                )
            raise VerificationError(
                f"The FP32 model finds almost nothing in the {count} {noun}s, "
                "so they cannot show a loss.",
                f"{self._adapter.better_inputs()} {unchecked}",
            )
        if calibrated and not self.enough:
            by_objects = self._fewest_telling * count / max(self._telling, 1)
            wanted = math.ceil(1.5 * max(self._fewest, by_objects))  # a third calibrates
            lack = f"and at least {self._fewest} are needed"
            if count >= self._fewest:
                lack = f"and only {self._telling} of them show something that the model finds"
            raise VerificationError(
                f"Too little evidence: {count} different {noun}s are left to measure the loss on, "
                f"{lack}.",
                f"Give {wanted} or more typical {noun}s in all. {unchecked}",
            )

    def needed_budget(self, measured: Measurement) -> float:
        """The smallest ``max_drop`` with which this measurement passes."""
        return _statistics.needed_budget(measured.drop, measured.interval, self.enough)

    def keeps_budget(self, measured: Measurement) -> bool:
        return self.needed_budget(measured) <= self._max_drop

    def shortfall(self, measured: Measurement) -> str | None:
        """For a drop within the budget that does not pass: why not, and what to give."""
        max_drop = self._max_drop
        if not measured.drop <= max_drop < self.needed_budget(measured):
            return None
        count, noun = measured.inputs, self._adapter.item_name
        if not (self.enough and measured.interval):
            return (
                f"With so few {noun}s, only a much smaller loss can be confirmed. "
                f"Give {max(USUALLY_ENOUGH, 2 * self._fewest)} or more typical {noun}s of your own."
            )
        high = measured.interval[1]
        # The interval narrows with the root of the count, and a third is used for calibration.
        growth = ((high - measured.drop) / (max_drop + _statistics.MARGIN - measured.drop)) ** 2
        return (
            f"{count} {noun}s cannot rule out a loss of {high:.1f} points. "
            f"Give about {math.ceil(1.5 * count * min(1.2 * growth, 10))} typical {noun}s."
        )

    def measure(
        self,
        session: Session,
        backend: str,
        candidates: int,
        emulated: bool = False,
        adapter: Adapter | None = None,
    ) -> Measurement:
        """``candidates`` counts those that were measured on these inputs, with this one.

        ``adapter`` is the graph's, where it prepares the inputs in another way.
        """
        meter, own = self._meter, adapter or self._adapter

        def score(each: tuple[Any, Sequence[Any]]) -> list[Any]:
            sample = self._sample(each[0], own)
            result = own.interpret(session.run([own.feed(sample)])[0], sample)
            return [meter.tally(truth, result) for truth in each[1]]

        inputs = zip(track(self._items), self._truths, strict=True)
        # The first alone: a runner may treat the first shape that it meets in a way of its own.
        tallies = [score(next(inputs)), *in_parallel(score, inputs)]
        scorers = [meter.scorer(column) for column in zip(*tallies, strict=True)]
        before, after = self.before, scorers[-1](self._once)
        estimate = self._before[0](self._once) - scorers[0](self._once)

        count = len(self._items)
        drop = estimate_drop(self._before[-1], scorers[-1], count, candidates, meter.all_or_nothing)
        low, high = (round(end, _DIGITS) for end in drop.interval)
        return Measurement(
            backend=backend,
            emulated=emulated,
            metric=meter.metric,
            basis="labels" if meter.labelled else "estimate" if meter.estimates else "outputs",
            before=round(before, _DIGITS),
            after=round(after, _DIGITS),
            drop=round(drop.value, _DIGITS),
            interval=(low, high) if self.enough else None,
            inputs=count,
            candidates=candidates,
            correction=round(drop.correction, _DIGITS),
            estimate=round(estimate, _DIGITS)
            if meter.labelled and not math.isnan(estimate)
            else None,
        )

    def _sample(self, item: Any, adapter: Adapter) -> Tensors:
        sample: Tensors = item if self._examples else adapter.prepare(item)
        return sample


def _remembering(scorer: _statistics.Scorer) -> _statistics.Scorer:
    """Each candidate is measured with the same bootstrap draws."""
    known: dict[bytes, float] = {}

    def score(times: Any) -> float:
        if (key := times.tobytes()) not in known:
            known[key] = scorer(times)
        return known[key]

    return score


def describe(measured: Measurement, max_drop: float | None = None) -> str:
    """What was ``measured``, in words. ``max_drop`` is the budget to state beside it."""
    basis = {
        "labels": "with labels",
        "estimate": "estimated without labels",
        "outputs": "against the FP32 outputs",
    }[measured.basis]
    limit = "" if max_drop is None else f"; the limit (--max-drop) is {max_drop:g}"
    details = [f"from {measured.before:.2f} to {measured.after:.2f}, {basis}"]
    if measured.interval:
        low, high = measured.interval
        details.append(f"the 95% interval is {low:.2f} to {high:.2f}, on {measured.inputs} inputs")
    else:
        details.append(f"{measured.inputs} inputs are too few for an interval")
    if measured.candidates > 1:
        tried = f"{measured.candidates} candidates were tried"
        details.append(f"{measured.correction:.2f} is added because {tried}")
    return f"it loses {measured.drop:.2f} points of {measured.metric}{limit} ({'; '.join(details)})"


def as_check(measured: Measurement, max_drop: float) -> Check:
    """The check of what was ``measured`` against the budget ``max_drop``."""
    return Check(
        name="budget with real rounding" if measured.emulated else BUDGET_CHECK,
        backend=measured.backend,
        status="passed" if measured.drop <= max_drop else "failed",
        detail=describe(measured, max_drop),
    )
