"""Trying candidates in other processes. Whatever goes wrong with one becomes its row."""

from __future__ import annotations

import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Literal, TypeVar

from graphport import Bundle, VerificationError
from graphport.plugin import (
    Candidate,
    GraphportError,
    Measurement,
    Request,
    RequestError,
    UnavailableError,
    run_isolated,
    stage,
    track,
)
from graphport_quantize.accuracy import BUDGET_CHECK, describe
from graphport_quantize.options import BudgetOptions
from graphport_tune._drafts import Draft, time_drafts
from graphport_tune._finals import Examples, Referee
from graphport_tune._requests import Choice, Requests

T = TypeVar("T")
#: The drafts of one race are in memory together. Their FP32 files may add up to this.
_RACE_BYTES = 512 << 20
_Outcome = Literal["chosen", "slower", "over budget", "not supported", "failed", "out of time"]


class _OutOfTimeError(GraphportError):
    pass


@dataclass
class Trial:
    choice: Choice
    outcome: _Outcome = "slower"
    milliseconds: float | None = None
    detail: str = ""
    measured: Measurement | None = None
    #: Set once it is verified and within the budget.
    bundle: Path | None = None
    examples: Examples = ()

    def row(self) -> Candidate:
        return Candidate.model_validate(
            {
                "backend": self.choice.backend,
                "precision": self.choice.precision,
                "options": self.choice.form,
                "outcome": self.outcome,
                "milliseconds": self.milliseconds,
                "detail": self.detail,
                "measured": self.measured,
            }
        )

    def failed(self, error: GraphportError) -> None:
        self.detail = " ".join(error.cause.split())
        if isinstance(error, _OutOfTimeError):
            self.outcome = "out of time"
        elif isinstance(error, RequestError | UnavailableError):
            self.outcome = "not supported"
        else:
            self.outcome = "over budget" if _missed_budget(error) else "failed"


@dataclass
class Trials:
    source: str
    requests: Requests
    scratch: Path
    referee: Referee
    #: By ``time.monotonic``.
    deadline: float

    def __post_init__(self) -> None:
        self._numbers, self._measured = count(), 0
        self._plain = Bundle(self.referee.plain)
        choice = Choice(self._plain.manifest.backends[0].name, "fp32")
        # It is what the others are measured against, so no limit holds for it.
        with stage("time", str(choice)):
            (self._pace,) = self.referee.race(self._plain.path)
        self.baseline = Trial(choice, "slower", round(self._pace, 4), "the plain conversion")
        self.baseline.bundle = self._plain.path

    def drafts(self, choices: Sequence[Choice], pacer: Trial) -> list[Trial]:
        """Timed beside ``pacer``, and not checked. They share a process, unless that ends badly."""
        trials = [Trial(choice) for choice in choices]
        step = max(_RACE_BYTES // self._plain.model.stat().st_size - 1, 1)
        for start in range(0, len(trials), step):
            group = trials[start : start + step]
            with stage("time", f"{len(group)} candidates", slow=True):
                if len(group) > 1:
                    with suppress(GraphportError):
                        self._race(group, pacer, share=0.5)
                        continue
                for trial in track(group):
                    try:
                        self._race([trial], pacer)
                    except GraphportError as error:
                        trial.failed(error)
        return trials

    def _race(self, trials: Sequence[Trial], pacer: Trial, share: float = 1) -> None:
        drafts = [self._draft(each.choice) for each in (pacer, *trials)]
        threads = self.referee.given.get("threads")
        call = partial(time_drafts, drafts, self.referee.timed, threads)
        pace, *outcomes = self._within_time(call, share)
        if isinstance(pace, GraphportError):
            raise pace
        assert pacer.milliseconds
        for trial, outcome in zip(trials, outcomes, strict=True):
            if isinstance(outcome, GraphportError):
                trial.failed(outcome)
            else:
                trial.milliseconds = round(pacer.milliseconds * outcome / pace, 4)

    def _draft(self, choice: Choice) -> Draft:
        """From the plain bundle, which needs no framework, unless the network would differ."""
        if any(each.exports for each in choice.levers):
            return Draft(self.source, self.requests.common | self.requests.chosen(choice))
        return Draft(str(self._plain.path), self.requests.chosen(choice))

    def finish(self, trial: Trial, tighter: bool) -> None:
        """Convert the source itself, with every check, and hold the result to the budget.

        A reduction keeps a budget of its own, against FP32 in the same form. ``tighter`` halves it.
        """
        budget = Request(self.referee.given).read(BudgetOptions).max_drop
        aim = None if trial.choice.precision == "fp32" else budget / 2 if tighter else budget
        with stage("check", str(trial.choice), slow=True):
            try:
                self._check(trial, aim)
            except GraphportError as error:
                trial.failed(error)

    def _check(self, trial: Trial, aim: float | None) -> None:
        choice, folder = trial.choice, self.scratch / f"candidate-{next(self._numbers)}"
        lossy = choice.precision != "fp32" or not all(each.exact for each in choice.levers)
        options = self.requests.final(choice) | {"max_drop": aim}
        number = self._measured + 1 if lossy else None
        result = self._within_time(
            partial(self.referee.judge, self.source, folder, options, number)
        )
        self._measured += lossy
        trial.measured, trial.detail = result.measured, "verified: the same results as the source"
        if result.measured:
            trial.detail = describe(result.measured)
        if result.share is None:
            trial.outcome = "over budget"
            return
        trial.milliseconds = round(self._pace * result.share, 4)
        trial.outcome, trial.bundle, trial.examples = "slower", folder, result.examples

    def _within_time(self, call: Callable[[], T], share: float = 1) -> T:
        """In a process of its own, which gets that ``share`` of the time that is left."""
        if (left := self.deadline - time.monotonic()) > 0:
            with suppress(subprocess.TimeoutExpired):
                return run_isolated(call, share * left)[0]
        raise _OutOfTimeError("The time limit was reached.")


def _missed_budget(error: GraphportError) -> bool:
    checks = error.checks if isinstance(error, VerificationError) else ()
    return any(check.name == BUDGET_CHECK and check.status == "failed" for check in checks)
