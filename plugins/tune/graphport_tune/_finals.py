"""A finalist: converted from the source with every check, held to the budget, and timed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from graphport import convert
from graphport.pipeline import stored_expectations
from graphport.plugin import (
    Measurement,
    Observation,
    OpenBundle,
    Request,
    Session,
    UnavailableError,
    in_parallel,
    load_plugins,
    open_bundle,
    stage,
    threads_per_call,
)
from graphport_quantize.accuracy import MOST_IN_HOLDOUT, AccuracyEvaluator
from graphport_quantize.options import BudgetOptions
from graphport_tune._timing import Side, race

_TIMED_INPUTS, _EXAMPLES = 8, 4
#: As in ``Verification.examples``.
Examples = Sequence[tuple[Any, ...]]


@dataclass(frozen=True)
class Result:
    #: Against the plain conversion. None for a candidate that can lose nothing.
    measured: Measurement | None
    #: Its time as a share of the plain conversion's. None if it is over the budget.
    share: float | None = None
    examples: Examples = ()


@dataclass(frozen=True)
class Referee:
    """What every finalist is held to."""

    #: The verified FP32 bundle that the user's options give.
    plain: Path
    #: All inputs, and those that no calibration sees.
    files: Sequence[Path]
    holdout: Sequence[Path]
    #: The options of the tuning.
    given: Mapping[str, Any]

    @property
    def timed(self) -> Sequence[Path]:
        return self.files[:_TIMED_INPUTS]

    def judge(
        self, source: str, folder: Path, options: Mapping[str, Any], number: int | None
    ) -> Result:
        """``number`` counts the candidates on the holdout, with this one. None leaves that out."""
        checks = convert(source, folder, **options).manifest.checks
        if skipped := [check for check in checks if check.status != "passed"]:
            raise UnavailableError(f"{skipped[0].name} was not run: {skipped[0].detail}.")
        measured, opened = None, _for_few_runs(folder)
        backend = opened.targets[0].backend.name
        with stage("budget", backend), closing(opened.start()) as runner:
            session = opened.session(runner)
            if number:
                # Each side prepares the inputs its own way, so the cost of another form counts too.
                unfitted = opened.bundle.manifest.precision == "fp32"
                files = self.files[:MOST_IN_HOLDOUT] if unfitted else self.holdout
                evaluator = self._evaluator(files)
                measured = evaluator.measure(session, backend, number, adapter=opened.adapter)
                if not evaluator.keeps_budget(measured):
                    return Result(measured)
            examples = _examples(opened, session)
        theirs, own = self.race(self.plain, folder)
        return Result(measured, own / theirs, examples)

    def race(self, *bundles: Path) -> list[float]:
        """Each one's milliseconds for a call."""
        with stage("bench"), ExitStack() as stack:
            options = {"threads": self.given.get("threads")}
            sides = []
            for path in bundles:
                opened = open_bundle(load_plugins(), path, "bench", options)
                session = opened.session(stack.enter_context(closing(opened.start())))
                sides.append((opened.adapter, session, opened.bundle.manifest.batch, self.timed))
            return race(list(in_parallel(lambda each: Side(*each), sides)))

    def plain_examples(self) -> Examples:
        opened = _for_few_runs(self.plain)
        with closing(opened.start()) as runner:
            return _examples(opened, opened.session(runner))

    def _evaluator(self, files: Sequence[Path]) -> AccuracyEvaluator:
        request, before = Request(self.given), _for_few_runs(self.plain)
        assert before.task.meter
        meter = before.task.meter(before.adapter, request)
        max_drop, threads = request.read(BudgetOptions).max_drop, threads_per_call()
        with before.network(before.targets[0].backend, Request({"threads": threads})) as fp32:
            evaluator = AccuracyEvaluator(meter, before.adapter, files, fp32, False, max_drop)
        evaluator.require_evidence(calibrated=False)
        return evaluator


def _for_few_runs(bundle: Path) -> OpenBundle:
    opened = open_bundle(load_plugins(), bundle, "load", {})
    target = opened.targets[0]
    target = replace(target, artifact=replace(target.artifact, few_runs=True))
    return replace(opened, targets=[target])


def _examples(opened: OpenBundle, session: Session) -> Examples:
    """For the report's pictures, which are drawn anew when the tuning is added to it."""
    adapter, step, examples = opened.adapter, Observation.FINAL, []
    for case in stored_expectations(opened.bundle)[:_EXAMPLES]:
        (outputs,) = session.run([adapter.feed(case.sample)])
        results = adapter.observe(outputs, None, case.sample).results
        if step in case.results and step in results:
            examples.append((case.name, case.sample, case.results[step], results[step]))
    return examples
