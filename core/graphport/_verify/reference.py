"""Where a conversion's expectations come from: the source, or the bundle that stands for it."""

from __future__ import annotations

from collections.abc import Iterator

from graphport._predictor import bind
from graphport._progress import note, stage, track
from graphport._verify.evidence import Expectation
from graphport._verify.scorecard import Scorecard, raise_on_failure
from graphport._verify.verify import stored_expectations
from graphport.plugin._adapter import Adapter, Case
from graphport.plugin._data import Check, Conversion
from graphport.plugin._options import ConvertOptions, Request
from graphport.plugin._records import Task


class Reference:
    """Iterating runs the source on each case, and collects those that the bundle will keep."""

    def __init__(self, conversion: Conversion, task: Task, adapter: Adapter) -> None:
        self._conversion = conversion
        self._adapter = adapter
        runs = conversion.model.reference is not None
        self._makers = adapter.cases(conversion.plan, conversion.request) if runs else ()
        self._verifying = conversion.request.read(ConvertOptions).verify
        self._inherited: list[Expectation] = []
        self.kept: list[Expectation] = []
        self.checks: list[Check] = []
        if conversion.model.bundle:
            with stage("verify", "source"):
                self._take_over(task)

    def __iter__(self) -> Iterator[Expectation]:
        self.kept = list(self._inherited)
        yield from self._inherited
        for make in track(self._makers):
            with stage("verify", "source"):
                case = make()
                if not case.keep and not self._verifying:
                    note("With --no-verify your own inputs are not checked.")
                    continue
                if case.keep and self._inherited:
                    continue
                seen = self._adapter.expect(self._conversion.model.reference, case)
            expected = Expectation.of(case.name, case.sample, seen)
            if case.keep:
                self.kept.append(expected.thinned())
            yield expected

    def keep_only(self) -> None:
        """Collect the source's results for a later check, and compare nothing now."""
        for _ in self:
            pass

    def _take_over(self, task: Task) -> None:
        """Hold a bundle's network to the original's results before it serves as the source.

        Those results go into the new bundle too, unless sizes or thresholds have changed.
        """
        model = self._conversion.model
        assert model.bundle is not None
        earlier = bind(task, model.bundle, Request())
        stored = stored_expectations(model.bundle)
        scorecard = Scorecard(earlier)
        for expected in stored:
            case = Case(expected.name, item=None, sample=expected.sample, keep=True)
            scorecard.add(expected, earlier.expect(model.reference, case), "source")
        self.checks = scorecard.checks("the bundle keeps no results")
        raise_on_failure(self.checks, "Convert the original source again.")
        if earlier.fingerprint() == self._adapter.fingerprint():
            self._inherited = stored
