"""Which candidates are tried, and in what order.

Timing is quick and checking is slow. So drafts are timed first, and only the fastest are checked.
"""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from graphport.plugin import Backend, GraphportError, Lever, Request, UnavailableError, stage
from graphport_tune._requests import Choice
from graphport_tune._trials import Trial, Trials

#: A smaller gain is within the noise of a timing.
_WORTH_IT = 0.98
#: A lower precision costs accuracy, and may even be computed in FP32.
_WORTH_REDUCING = 0.95
#: To be checked first it must save more: FP32 is likelier to pass, and to match its draft.
_AHEAD_OF_FP32 = 0.9
#: With more layers in float, about this share of what a reduction saves is left.
_LEFT_WHEN_TIGHTER = 1 / 3
#: The share of the time that drafts may take.
_FOR_DRAFTS = 0.5
#: Should time run out, the likely winners have been tried.
_FIRST = {"int8": 0, "fp32": 1, "bf16": 2}


@dataclass(frozen=True)
class _Turn:
    """A candidate that waits to be checked, with the time that is expected of it."""

    milliseconds: float
    #: Of the same backend and form. NaN if that was not timed.
    in_fp32: float
    choice: Choice
    #: A second try, in which the reduction gets half of the budget.
    tighter: bool = False

    @property
    def rank(self) -> float:
        return self.milliseconds / (1 if self.choice.precision == "fp32" else _AHEAD_OF_FP32)


class Search:
    def __init__(self, trials: Trials, levers: Sequence[Sequence[Lever]]) -> None:
        self._trials = trials
        self._requests = trials.requests
        self._levers = [list(filter(self._requests.offers, group)) for group in levers]
        self.tried: list[Trial] = []

    def run(self) -> Trial | None:
        """The fastest checked candidate."""
        trials = self._trials
        baseline = trials.baseline
        self.tried.append(baseline)
        end, now = trials.deadline, time.monotonic()
        trials.deadline = now + _FOR_DRAFTS * (end - now)
        runtimes = [baseline] if self._allowed(baseline.choice) else []
        best = next(iter(runtimes), None)
        others = [each for each in self._runtimes() if each != baseline.choice]
        runtimes += self._drafts(others, baseline)
        runtimes = sorted(_worthwhile([each for each in runtimes if each.milliseconds]), key=_time)
        forms = self._forms(runtimes[0]) if runtimes else []
        trials.deadline = end

        # A form is taken to gain as much on each runtime as on the fastest.
        full = {r.choice.backend: _time(r) for r in runtimes if r.choice.precision == "fp32"}
        waiting = [
            _Turn(
                gain * _time(runtime),
                gain * full.get(runtime.choice.backend, math.nan),
                replace(runtime.choice, levers=levers),
            )
            for runtime in runtimes
            for gain, levers in forms
        ]
        while waiting:
            waiting.remove(turn := min(waiting, key=lambda each: each.rank))
            if best and turn.milliseconds >= _WORTH_IT * _time(best):
                continue
            trial = next((each for each in self.tried if each.choice == turn.choice), None)
            if trial is None:
                self.tried.append(trial := Trial(turn.choice))
            trials.finish(trial, turn.tighter)
            if trial.bundle and not (best and _time(best) <= _time(trial)):
                best = trial
            if trial.outcome == "out of time":
                break
            if trial.outcome == "over budget" and trial.measured:
                waiting = _after_a_miss(turn, waiting)
        return best

    def _allowed(self, choice: Choice) -> bool:
        names = [backend.name for backend in self._requests.backends]
        return choice.backend in names and self._requests.precision in (None, choice.precision)

    def _runtimes(self) -> list[Choice]:
        choices = [each for backend in self._requests.backends for each in self._offered(backend)]
        return sorted(choices, key=lambda each: _FIRST.get(each.precision, len(_FIRST)))

    def _offered(self, backend: Backend) -> Iterator[Choice]:
        """What cannot run here gets its row at once."""
        asked = self._requests.precision
        choice = Choice(backend.name, asked or "any")
        try:
            with stage("request", backend.name):
                request = Request(self._requests.for_backend(backend.name))
                availability = backend.availability(request)
                if not (availability.can_compile and availability.can_run):
                    raise UnavailableError(availability.detail)
                if availability.emulated:
                    raise UnavailableError("It is emulated here, so it cannot be timed.")
                offered = backend.capabilities_for(request).precisions
        except GraphportError as error:
            self.tried.append(Trial(choice))
            self.tried[-1].failed(error)
            return
        for precision in [asked] if asked else sorted(offered):
            yield replace(choice, precision=precision)

    def _forms(self, fastest: Trial) -> list[tuple[float, Sequence[Lever]]]:
        """The levers that pay, with the share of the time that is left: all, the exact, none."""
        # Those that export come last: the others are compiled meanwhile.
        offered = sorted(chain(*self._levers), key=lambda lever: lever.exports)
        alone = self._drafts([replace(fastest.choice, levers=(each,)) for each in offered], fastest)
        gains = [
            (_time(trial) / _time(fastest), trial.choice.levers[0])
            for trial in alone
            if trial.milliseconds and _time(trial) < _WORTH_IT * _time(fastest)
        ]
        groups = ([each for each in gains if each[1] in group] for group in self._levers)
        best = [min(group, key=lambda each: each[0]) for group in groups if group]
        exact = [(gain, lever) for gain, lever in best if lever.exact]
        forms = [[], *([exact] if exact and exact != best else []), *([best] if best else [])]
        return [
            (math.prod(gain for gain, _ in form), tuple(lever for _, lever in form))
            for form in forms
        ]

    def _drafts(self, choices: Sequence[Choice], pacer: Trial) -> list[Trial]:
        self.tried += (drafts := self._trials.drafts(choices, pacer))
        return drafts


def _after_a_miss(turn: _Turn, waiting: list[_Turn]) -> list[_Turn]:
    """The turns that are left. Each look at the holdout makes it harder for the later ones."""
    if turn.choice.precision == "fp32":  # the form alone costs too much, on any runtime
        return [each for each in waiting if each.choice.levers != turn.choice.levers]
    if turn.tighter:
        return waiting
    if math.isnan(turn.in_fp32):
        return [*waiting, replace(turn, tighter=True)]
    milliseconds = turn.in_fp32 - _LEFT_WHEN_TIGHTER * (turn.in_fp32 - turn.milliseconds)
    again = replace(turn, milliseconds=milliseconds, tighter=True)
    return [*waiting, again] if milliseconds < _WORTH_REDUCING * turn.in_fp32 else waiting


def _worthwhile(timed: Sequence[Trial]) -> Iterator[Trial]:
    full = {each.choice.backend: _time(each) for each in timed if each.choice.precision == "fp32"}
    for trial in timed:
        limit = _WORTH_REDUCING * full.get(trial.choice.backend, math.inf)
        if trial.choice.precision == "fp32" or _time(trial) < limit:
            yield trial
        else:
            trial.detail = f"less than {1 - _WORTH_REDUCING:.0%} faster than in fp32"


def _time(trial: Trial) -> float:
    assert trial.milliseconds
    return trial.milliseconds
