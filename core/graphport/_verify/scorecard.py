"""Adding up comparisons, case by case, into checks."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from graphport._api.adapter import Adapter, Observation
from graphport._bundle.evidence import CEILING, TOLERANCE, Expectation
from graphport._bundle.manifest import Check

#: From this share of a limit up, the limit is measured on the case itself. Another machine will
#: round otherwise, and has only the stored limit.
_NEAR_THE_LIMIT = 0.5


@dataclass(frozen=True)
class _Comparison:
    """Of one tensor, or of one step's results."""

    step: str
    fault: str | None
    gap: float | None = None
    limit: float = TOLERANCE
    agreeing: int | None = None

    @property
    def doubtful(self) -> bool:
        return bool(self.fault) or (self.gap or 0) > _NEAR_THE_LIMIT * self.limit


@dataclass
class _Tally:
    cases: int = 0
    #: Cases that show nothing, since rounding alone changes the source's answer.
    unstable: int = 0
    largest_gap: float | None = None
    limit: float = TOLERANCE
    agreeing: int | None = None
    fault: str | None = None
    why_skipped: str | None = None
    #: A hash of the source's tensors for each case. If they never change, agreeing shows little.
    answers: set[int] = field(default_factory=set)
    #: By tensor, the cases in which the source gave only NaN.
    all_nan: Counter[str] = field(default_factory=Counter)

    def count(self, comparison: _Comparison) -> None:
        if comparison.gap is not None:
            self.largest_gap = max(self.largest_gap or 0, comparison.gap)
            self.limit = max(self.limit, comparison.limit)
        if comparison.agreeing is not None:
            self.agreeing = (self.agreeing or 0) + comparison.agreeing

    @property
    def found_nothing(self) -> bool:
        return self.agreeing == 0 and self.largest_gap is None

    def why_undecided(self) -> str | None:
        if self.unstable and self.cases < 2:
            return (
                f"rounding errors alone change the source's own answer for {self.unstable} of "
                f"the {self.unstable + self.cases} inputs"
            )
        if self.found_nothing:
            return f"the source finds nothing in the {self.cases} inputs, so nothing was compared"
        if self.cases > 1 and len(self.answers) == 1:
            return "the source gave the same output for every input, so a match proves nothing"
        return None

    def detail(self) -> str:
        parts = [f"{self.cases} inputs" if self.cases != 1 else "1 input"]
        if self.largest_gap is not None:
            parts.append(
                f"tensors within {self.largest_gap:.0e} of their largest value "
                f"(limit {self.limit:.0e})"
                if self.largest_gap
                else "tensors equal"
            )
        if self.agreeing:
            parts.append(f"all results agree ({self.agreeing})")
        if self.unstable:
            parts.append(f"{self.unstable} more left out, as rounding changes the source's answer")
        return ", ".join(parts)


class Scorecard:
    """A tally for each check, in the order in which they first come up.

    With ``stored``, the cases are a bundle's own, and no better ones can be given.
    """

    def __init__(self, adapter: Adapter, backend: str | None = None, stored: bool = False) -> None:
        self._adapter = adapter
        self._backend = backend
        self._stored = stored
        self._tallies: dict[str, _Tally] = {}

    @property
    def differs(self) -> bool:
        """Whether a comparison has failed. A model that does not run has none."""
        return any(tally.fault and tally.cases for tally in self._tallies.values())

    def add(
        self, expected: Expectation, seen: Observation, check: str | None = None
    ) -> Expectation:
        """Compare each step that was observed. Each is its own check, unless one is named.

        Returns the expectation with the limits that were used.
        """
        comparisons = list(self._compare(expected, seen))
        if expected.measured and not self.differs and any(each.doubtful for each in comparisons):
            expected = expected.measured()
            comparisons = list(self._compare(expected, seen))
        counted, left_out = set(), set()
        for step in (*expected.tensors, *expected.results):
            name = check or step
            tally = self._tallies.setdefault(name, _Tally())
            own = [each for each in comparisons if each.step == step]
            if step in expected.unstable and _explained_by_rounding(own):
                left_out.add(name)
                continue
            for each in own:
                counted.add(name)
                tally.count(each)
                if each.fault:
                    self.fail(name, f"{each.fault} ({expected.name})")
            if own and step in expected.tensors and not check:
                tensors = expected.tensors[step]
                tally.all_nan.update(key for key, each in tensors.items() if each.all_nan)
                if not expected.results:
                    tally.answers.add(hash(tuple(t.values.tobytes() for t in tensors.values())))
        for name in counted:
            self._tallies[name].cases += 1
        for name in left_out - counted:
            self._tallies[name].unstable += 1
        return expected

    def fail(self, check: str, fault: str) -> None:
        tally = self._tallies.setdefault(check, _Tally())
        tally.fault = tally.fault or fault

    def skip(self, check: str, reason: str) -> None:
        self._tallies.setdefault(check, _Tally()).why_skipped = reason

    def checks(self, why_not_run: str) -> list[Check]:
        # A bundle's empty step was decided when it was made, on inputs that it does not keep.
        covered = self._stored and any(tally.agreeing for tally in self._tallies.values())
        return [
            Check.model_validate(
                {"name": name, "backend": self._backend, **self._outcome(tally, why_not_run)}
            )
            for name, tally in self._tallies.items()
            if tally.fault
            or not (tally.found_nothing and (covered or name in self._adapter.optional_steps))
        ]

    def _outcome(self, tally: _Tally, why_not_run: str) -> dict[str, str]:
        for key, count in tally.all_nan.items():
            if 2 * count > tally.cases:
                detail = f"the source itself gives only NaN for {key}, on {count} inputs"
                return {"status": "failed", "detail": detail}
        if tally.fault:
            return {"status": "failed", "detail": tally.fault}
        if tally.why_skipped or not (tally.cases or tally.unstable):
            return {"status": "not run", "detail": tally.why_skipped or why_not_run}
        if not (why := tally.why_undecided()):
            return {"status": "passed", "detail": tally.detail()}
        if self._stored:
            return {"status": "not run", "detail": why}
        needs = f"{self._adapter.better_inputs()} --no-verify converts without the checks."
        return {"status": "not run", "detail": why, "needs": needs}

    def _compare(self, expected: Expectation, seen: Observation) -> Iterator[_Comparison]:
        for step, tensors in expected.tensors.items():
            for key, tensor in tensors.items() if step in seen.tensors else ():
                array = seen.tensors[step].get(key)
                gap, fault = (0, "is missing") if array is None else tensor.compare(array)
                if tensor.limit == math.inf and array is not None:  # even the shape can change
                    fault = None
                limit = min(tensor.limit, CEILING) if step in expected.unstable else tensor.limit
                yield _Comparison(step, fault and f"{key} {fault}", gap, limit)
        for step, result in expected.results.items():
            if step in seen.results:
                actual = seen.results[step]
                count, fault = self._adapter.compare(step, result, actual, expected.sample)
                yield _Comparison(step, fault, agreeing=count)


def _explained_by_rounding(comparisons: list[_Comparison]) -> bool:
    """For an unstable step. Tensors that are off by more than rounding moves them still fail."""
    tensors = [each for each in comparisons if each.gap is not None]
    if tensors:
        differ = any((each.gap or 0) > CEILING for each in tensors)
        return differ and not any(each.fault for each in tensors)
    return any(each.fault for each in comparisons)
