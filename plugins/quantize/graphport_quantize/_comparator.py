"""Comparing a reduced model with its source, where no two machines round alike.

The budget shows once that the model's error is harmless. Elsewhere it must not be much larger.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from statistics import median
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphport.pipeline import Expectation, Expected, Subject, run_checks
from graphport.plugin import Check, Manifest, Meter, Observation, Request, Task, Verification, track
from graphport_quantize.accuracy import BUDGET_CHECK

#: The RMS error that a compiler's own quantization may add, unless its backend declares one.
COMPILER_TOLERANCE = 0.5
_RESULTS = Observation.FINAL
_GROWTH = 2
# Added to each limit. Results get more, since a small change can carry one over a threshold.
_TENSOR_SLACK, _RESULT_SLACK = 0.01, 0.05
_UNLIKE_RESULTS = 0.5
#: Added to a tensor's RMS, so that one of zeros has no infinite error.
_SMALLEST_RMS = 0.01
#: By step, and by the name of the case.
Gaps = Mapping[str, Mapping[str, float]]


@dataclass(frozen=True)
class Tolerances:
    """How far a reduced model may be from its source."""

    meter: Meter
    #: What was measured when the budget held.
    known: Gaps
    #: The limit for the median case of a step that is not known.
    tolerance: float
    #: The budget. Each point above the first adds 1% to the limits of what the metric leaves out.
    max_drop: float = 1
    #: The names of the user's own cases. Where there are any they decide, as the model was made
    #: for their kind. They are not recorded.
    user_cases: Collection[str] = ()
    #: What the fallback backend makes of the same graph.
    on_fallback: Gaps = field(default_factory=dict)
    #: The shapes of each case's feeds, and the limit for the best case of each shape.
    shapes: Mapping[str, str] = field(default_factory=dict)
    at_each_shape: float = math.inf


class QuantizedComparator:
    """Adds up one backend's comparisons into checks."""

    #: Rounding explains small differences, so no fault is sought behind one.
    differs = False

    def __init__(self, tolerances: Tolerances, backend: str) -> None:
        self._tolerances = tolerances
        self._backend = backend
        self._gaps: dict[str, dict[str, float]] = defaultdict(dict)
        #: The gaps of the stored cases, for the manifest.
        self.recorded: dict[str, dict[str, float]] = {}
        self._faults: dict[str, str] = {}
        self._skipped: dict[str, str] = {}
        self._order: dict[str, None] = {}
        #: The cases in which the source or the model has found something.
        self._finding: set[str] = set()
        self._unscored: dict[str, list[tuple[float, float, float]]] = defaultdict(list)

    def add(
        self, expected: Expectation, seen: Observation, check: str | None = None
    ) -> Expectation:
        """With a check named, ``expected`` is the same model's answer in another setting."""
        gaps: dict[str, float] = {}
        for step, tensors in expected.tensors.items():
            self._order.setdefault(check or step)
            if step in seen.tensors:
                arrays = seen.tensors[step]
                each = [
                    _rms_error(t, arrays[k]) if k in arrays else math.inf
                    for k, t in tensors.items()
                ]
                gaps[step] = max(each, default=0)
        if _RESULTS in expected.results and _RESULTS in seen.results:
            self._order.setdefault(check or _RESULTS)
            meter = self._tolerances.meter
            sides = expected.results[_RESULTS], seen.results[_RESULTS]
            gaps[_RESULTS] = meter.distance(*sides)
            if gaps[_RESULTS] or all(each.size for each in sides[0].values()):
                self._finding.add(expected.name)
            for part, measured in ({} if check else meter.unscored(*sides)).items():
                self._order.setdefault(part)
                if not math.isnan(measured[0]):
                    self._unscored[part].append(measured)
                    self._skipped.pop(part, None)
                elif part not in self._unscored:
                    self._skipped[part] = "the two models find no object in common"
        for step, gap in gaps.items():
            name = check or step
            known = self._gaps.get(step) if check else self._tolerances.known.get(step)
            limit = _limit(step, known, expected.name) if known else math.inf
            beside = self._tolerances.on_fallback.get(step, {})
            if expected.name in beside and not check and step != _RESULTS:
                limit = max(_limit(step, beside, expected.name), self._tolerances.tolerance)
            if not math.isfinite(gap):
                self.fail(name, f"the {step} step is not finite, or is missing ({expected.name})")
                continue
            if gap > limit:
                problem = f"is off by {gap:.1%}; the limit is {limit:.1%} ({expected.name})"
                self.fail(name, f"the {step} step {problem}")
            recorded = not check and expected.name not in self._tolerances.user_cases
            for table in [self._gaps, self.recorded] if recorded else [self._gaps]:
                cases = table.setdefault(name, {})
                cases[expected.name] = max(round(gap, 5), cases.get(expected.name, 0))
        return expected

    def fail(self, check: str, fault: str) -> None:
        self._order.setdefault(check)
        self._faults.setdefault(check, fault)

    def skip(self, check: str, reason: str) -> None:
        self._order.setdefault(check)
        self._skipped[check] = reason

    def checks(self, why_not_run: str) -> list[Check]:
        return [
            Check.model_validate(
                {"name": name, "backend": self._backend, **self._outcome(name, why_not_run)}
            )
            for name in self._order
            if name in self._faults or not self._compared_nothing(name)
        ]

    def _compared_nothing(self, name: str) -> bool:
        """Results that are empty on both sides make no check. The budget has had other inputs."""
        return name == _RESULTS and name in self._gaps and not self._finding

    def _wrong_shape(self, gaps: Mapping[str, float]) -> str | None:
        shapes, limit = self._tolerances.shapes, self._tolerances.at_each_shape
        for shape in dict.fromkeys(shapes[case] for case in gaps if case in shapes):
            best = min(gap for case, gap in gaps.items() if shapes.get(case) == shape)
            if best > limit:
                fault = f"every input of shape {shape} is off by {best:.1%} or more"
                return f"{fault}; the limit is {limit:.1%}"
        return None

    def _outcome(self, name: str, why_not_run: str) -> dict[str, str]:
        gaps, tolerance = self._gaps.get(name), self._tolerances.tolerance
        if name in self._faults:
            return {"status": "failed", "detail": self._faults[name]}
        if measured := self._unscored.get(name):
            usual, limit, _ = _weighted_median(measured)
            limit += max(self._tolerances.max_drop - 1, 0) / 100
            detail = f"the median difference is {usual:.2%}, on {len(measured)} inputs"
            status = "passed" if usual <= limit else "failed"
            return {"status": status, "detail": f"{detail}; the limit is {limit:.0%}"}
        if name in self._skipped or not gaps:
            return {"status": "not run", "detail": self._skipped.get(name, why_not_run)}
        if fault := name != _RESULTS and self._wrong_shape(gaps):
            return {"status": "failed", "detail": fault}
        gaps = {
            case: gap for case, gap in gaps.items() if name != _RESULTS or case in self._finding
        }
        gaps = {
            case: gap for case, gap in gaps.items() if case in self._tolerances.user_cases
        } or gaps
        usual = median(gaps.values())
        detail = f"the median difference is {usual:.2%}, on {len(gaps)} inputs"
        if name in self._tolerances.known:
            return {"status": "passed", "detail": f"{detail}, as it was at the conversion"}
        if name not in self.recorded:
            return {"status": "passed", "detail": f"{detail}, which rounding explains"}
        limit = _UNLIKE_RESULTS if name == _RESULTS else tolerance
        status = "passed" if usual <= limit else "failed"
        return {"status": status, "detail": f"{detail}; the limit is {limit:.0%}"}


def _weighted_median(measured: list[tuple[float, float, float]]) -> tuple[float, float, float]:
    ordered = sorted(measured)
    totals = list(accumulate(weight for _, _, weight in ordered))
    return ordered[bisect_left(totals, totals[-1] / 2)]


def _limit(step: str, known: Mapping[str, float], case: str) -> float:
    gap = max(known.get(case, 0), median(known.values()))
    return _GROWTH * gap + (_RESULT_SLACK if step == _RESULTS else _TENSOR_SLACK)


def verify_stored(
    subject: Subject, manifest: Manifest, task: Task, cases: Sequence[Expectation]
) -> Verification:
    """These checks show that it is the model that was written, not that that one was good."""
    if task.meter is None:
        return run_checks(subject, track(cases))
    meter, budget = task.meter(subject.adapter, Request()), manifest.budget
    tolerances = Tolerances(meter, {}, COMPILER_TOLERANCE)
    left = [c for c in manifest.checks if (c.name, c.status) == (BUDGET_CHECK, "not run")]
    if budget:  # without one a compiler has reduced the model elsewhere, and no input would help
        tolerances = Tolerances(meter, budget.gaps, budget.tolerance, budget.max_drop)
        needs = (
            f"Convert this bundle again, with --precision {manifest.precision} and typical inputs."
        )
        left = [check.model_copy(update={"needs": needs}) for check in left]
    subject = replace(subject, comparator=partial(QuantizedComparator, tolerances))
    found = run_checks(subject, track(cases))
    return replace(found, checks=[*at_precision(manifest.precision, found.checks), *left])


def largest_gaps(comparators: Iterable[QuantizedComparator]) -> dict[str, dict[str, float]]:
    gaps: dict[str, dict[str, float]] = {}
    for comparator in comparators:
        for step, cases in comparator.recorded.items():
            known = gaps.setdefault(step, {})
            known |= {case: max(gap, known.get(case, 0)) for case, gap in cases.items()}
    return gaps


def at_precision(precision: str, checks: Iterable[Check]) -> list[Check]:
    """Named so that they can stand beside the same checks of another precision."""
    return [check.model_copy(update={"name": f"{precision} {check.name}"}) for check in checks]


def _rms_error(expected: Expected, array: NDArray[Any]) -> float:
    """The RMS error as a share of the RMS. Infinite only if a finite value was lost."""
    if array.shape != expected.shape:  # a length that follows the data
        return 1.0
    values = np.ravel(array)[:: expected.stride]
    if expected.values.dtype.kind != "f":
        return np.count_nonzero(values != expected.values) / max(values.size, 1)
    finite = np.isfinite(expected.values)
    wanted = expected.values[finite].astype(np.float64)
    error = float(np.linalg.norm(values[finite] - wanted))
    floor = _SMALLEST_RMS * math.sqrt(max(wanted.size, 1))
    return error / (float(np.linalg.norm(wanted)) + floor) if math.isfinite(error) else math.inf
