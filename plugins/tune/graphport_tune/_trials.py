"""Making, timing and judging one candidate. Whatever goes wrong becomes its row."""

from __future__ import annotations

import math
import shutil
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, Literal, TypeVar

from graphport import Bundle, VerificationError, convert
from graphport.plugin import (
    Artifact,
    Candidate,
    GraphportError,
    Measurement,
    Request,
    RequestError,
    Session,
    UnavailableError,
    load_plugins,
    open_bundle,
    run_isolated,
    stage,
)
from graphport_quantize.accuracy import BUDGET_CHECK, AccuracyEvaluator, describe
from graphport_quantize.options import BudgetOptions
from graphport_tune._requests import Choice, Requests
from graphport_tune._timing import race

T = TypeVar("T")
_TIMED_INPUTS = 16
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
    request: Request
    requests: Requests
    scratch: Path
    #: The verified FP32 bundle that the user's options give.
    plain: Bundle
    files: Sequence[Path]
    holdout: Sequence[Path]
    #: By ``time.monotonic``.
    deadline: float

    def __post_init__(self) -> None:
        self._numbers, self._measured = count(), count(1)
        self._networks: dict[str, Path] = {repr({}): self.plain.path}
        #: The fastest bundle so far, and its time. Every other one is timed beside it.
        self._pacer = (self.plain.path, math.nan)

    def draft(self, choice: Choice) -> Trial:
        """Timed, and not checked."""
        trial = Trial(choice)
        with stage("time", str(choice)):
            try:
                folder = self._convert(self._network(choice), self.requests.draft(choice))
                trial.milliseconds = self._time(folder)
                if folder != self._pacer[0]:
                    shutil.rmtree(folder)
            except GraphportError as error:
                trial.failed(error)
        return trial

    def baseline(self) -> Trial:
        """It is what the others are measured against, so no limit holds for it."""
        choice = Choice(self.plain.manifest.backends[0].name, "fp32")
        with stage("time", str(choice)):
            (milliseconds,) = run_isolated(self._race(self.plain.path))[0]
        self._pacer = (self.plain.path, milliseconds)
        return Trial(choice, "slower", milliseconds, "the plain conversion", None, self.plain.path)

    def finish(self, trial: Trial) -> None:
        """Convert the source itself, with every check, and hold the result to the budget.

        A reduction keeps a budget of its own, against FP32 in the same form. Where the form takes
        it over the limit, it gets another try with half as much.
        """
        budget = self.request.read(BudgetOptions).max_drop
        reduced = trial.choice.precision != "fp32"
        for aim in (budget, budget / 2) if reduced else (None,):
            with stage("check", str(trial.choice)):
                try:
                    self._check(trial, aim, budget)
                except GraphportError as error:
                    trial.failed(error)
                    if _missed_budget(error):
                        return
            if trial.outcome != "over budget":
                return

    def _check(self, trial: Trial, aim: float | None, budget: float) -> None:
        choice = trial.choice
        folder = self._convert(self.source, self.requests.final(choice) | {"max_drop": aim})
        if skipped := [c for c in Bundle(folder).manifest.checks if c.status != "passed"]:
            raise UnavailableError(f"{skipped[0].name} was not run: {skipped[0].detail}.")
        trial.detail = "verified: the same results as the source"
        if choice.precision != "fp32" or not all(each.exact for each in choice.levers):
            number, given = next(self._measured), self.request.given
            call = partial(_compare, self.plain.path, folder, self.holdout, given, number)
            trial.measured, needed = self._within_time(call)
            trial.detail = describe(trial.measured)
            if not needed <= budget:
                trial.outcome = "over budget"
                return
        trial.milliseconds = self._time(folder)
        trial.outcome, trial.bundle = "slower", folder

    def _network(self, choice: Choice) -> Path:
        """A bundle whose network suits the choice. Drafts start there, and need no framework."""
        options = Choice("", "", [each for each in choice.levers if each.exports]).form
        if repr(options) not in self._networks:
            backend = self.requests.for_backend(self.plain.manifest.backends[0].name)
            keywords = self.requests.plain | backend | options | {"verify": False}
            self._networks[repr(options)] = self._convert(self.source, keywords)
        return self._networks[repr(options)]

    def _convert(self, source: str | Path, options: Mapping[str, Any]) -> Path:
        folder = self.scratch / f"candidate-{next(self._numbers)}"
        self._within_time(partial(_convert, source, folder, options))
        return folder

    def _time(self, folder: Path) -> float:
        pacer, pace = self._pacer
        theirs, own = self._within_time(self._race(pacer, folder))
        milliseconds = round(pace * own / theirs, 4)
        if milliseconds < pace:
            self._pacer = (folder, milliseconds)
        return milliseconds

    def _race(self, *folders: Path) -> Callable[[], list[float]]:
        return partial(race, folders, self.files[:_TIMED_INPUTS], self.requests.for_timing())

    def _within_time(self, call: Callable[[], T]) -> T:
        if (left := self.deadline - time.monotonic()) > 0:
            with suppress(subprocess.TimeoutExpired):
                return run_isolated(call, left)[0]
        raise _OutOfTimeError("The time limit was reached.")


def _missed_budget(error: GraphportError) -> bool:
    checks = error.checks if isinstance(error, VerificationError) else ()
    return any(check.name == BUDGET_CHECK and check.status == "failed" for check in checks)


def _convert(source: str | Path, folder: Path, options: Mapping[str, Any]) -> None:
    convert(source, folder, **options)


def _compare(
    plain: Path, candidate: Path, files: Sequence[Path], given: Mapping[str, Any], number: int
) -> tuple[Measurement, float]:
    """The loss of the ``number``-th candidate to be measured, and the budget that it needs.

    Each side prepares the inputs its own way, so the cost of another form counts too.
    """
    registry, request = load_plugins(), Request(given)
    with stage("budget", "fp32"):
        before = open_bundle(registry, plain, "load", {})
        manifest, backend = before.bundle.manifest, before.targets[0].backend
        assert before.task.meter
        assert manifest.network
        meter = before.task.meter(before.adapter, request)
        network = Artifact(before.bundle.file(manifest.network), plain, axes=manifest.axes)
        with closing(backend.open(network, Request())) as runner:
            fp32, max_drop = Session(runner, manifest, None), request.read(BudgetOptions).max_drop
            evaluator = AccuracyEvaluator(meter, before.adapter, files, fp32, False, max_drop)
        evaluator.require_evidence(calibrated=False)
    after = open_bundle(registry, candidate, "load", {})
    backend = after.targets[0].backend
    with stage("budget", backend.name), closing(after.start()) as runner:
        session = after.session(runner)
        measured = evaluator.measure(session, backend.name, number, adapter=after.adapter)
    return measured, evaluator.needed_budget(measured)
