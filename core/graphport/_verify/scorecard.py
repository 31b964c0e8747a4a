"""Adding up comparisons, case by case, into checks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from graphport._errors import VerificationError
from graphport._verify.evidence import TOLERANCE, Expectation
from graphport.plugin._adapter import Adapter, Observation
from graphport.plugin._data import Check


@dataclass
class _Tally:
    cases: int = 0
    largest_gap: float | None = None
    limit: float = TOLERANCE
    agreeing: int | None = None
    fault: str | None = None
    why_skipped: str | None = None
    #: The source's peaks for each case. If they never change, equal tensors show little.
    peaks: set[tuple[float, ...]] = field(default_factory=set)

    @property
    def blind(self) -> bool:
        return self.cases > 1 and len(self.peaks) == 1

    def detail(self) -> str:
        parts = [f"{self.cases} inputs" if self.cases != 1 else "1 input"]
        if self.largest_gap is not None:
            parts.append(
                f"tensors within {self.largest_gap:.0e} of their peak (limit {self.limit:.0e})"
                if self.largest_gap
                else "tensors equal"
            )
        if self.agreeing is not None:
            parts.append(
                f"all results agree ({self.agreeing})"
                if self.agreeing
                else "both sides find nothing"
            )
        return ", ".join(parts)


class Scorecard:
    """A tally for each check, in the order in which they first come up."""

    def __init__(self, adapter: Adapter, backend: str | None = None) -> None:
        self._adapter = adapter
        self._backend = backend
        self._tallies: dict[str, _Tally] = {}

    @property
    def differs(self) -> bool:
        """Whether a comparison has failed. A model that does not run has none."""
        return any(tally.fault and tally.cases for tally in self._tallies.values())

    def add(self, expected: Expectation, seen: Observation, check: str | None = None) -> None:
        """Compare each step that was observed. Each is its own check, unless one is named."""
        counted = set()
        for step in (*expected.tensors, *expected.results):
            name = check or step
            tally = self._tallies.setdefault(name, _Tally())
            if step in seen.tensors:
                if not expected.results:
                    tally.peaks.add(
                        tuple(tensor.peak for tensor in expected.tensors[step].values())
                    )
                for key, tensor in expected.tensors[step].items():
                    array = seen.tensors[step].get(key)
                    gap, fault = (0, "is missing") if array is None else tensor.compare(array)
                    tally.largest_gap = max(tally.largest_gap or 0, gap)
                    tally.limit = max(tally.limit, tensor.limit)
                    if fault:
                        self.fail(name, f"{key} {fault} ({expected.name})")
            elif step in seen.results:
                count, fault = self._adapter.compare(
                    step, expected.results[step], seen.results[step], expected.sample
                )
                tally.agreeing = (tally.agreeing or 0) + count
                if fault:
                    self.fail(name, f"{fault} ({expected.name})")
            else:
                continue
            counted.add(name)
        for name in counted:
            self._tallies[name].cases += 1

    def fail(self, check: str, fault: str) -> None:
        tally = self._tallies.setdefault(check, _Tally())
        tally.fault = tally.fault or fault

    def skip(self, check: str, reason: str) -> None:
        self._tallies.setdefault(check, _Tally()).why_skipped = reason

    def checks(self, why_not_run: str) -> list[Check]:
        checks = []
        for name, tally in self._tallies.items():
            outcome = {"status": "passed", "detail": tally.detail()}
            if tally.fault:
                outcome = {"status": "failed", "detail": tally.fault}
            elif tally.why_skipped:
                outcome = {"status": "not run", "detail": tally.why_skipped}
            elif not tally.cases or tally.blind:
                blind = (
                    "the source gave the same for every input, so agreeing with it shows nothing"
                )
                outcome = {"status": "not run", "detail": blind if tally.blind else why_not_run}
            checks.append(Check.model_validate({"name": name, "backend": self._backend, **outcome}))
        return checks


def raise_on_failure(checks: Sequence[Check], fix: str) -> None:
    """The first failed check is nearest to the cause, as checks follow the data's way."""
    failed = [check for check in checks if check.status == "failed"]
    if failed:
        first, *others = failed
        where = f" on {first.backend}" if first.backend else ""
        also = (
            f" Also failed: {', '.join(dict.fromkeys(c.name for c in others))}." if others else ""
        )
        error = VerificationError(
            f"The {first.name} check failed{where}: {first.detail}.{also}", fix
        )
        error.stage, error.checks = f"verify ({first.name})", tuple(checks)
        raise error
