"""The source's side of each case: from the source, or from the bundle that stands for it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from graphport._api.adapter import Case
from graphport._api.stages import ConversionJob, Graph, TolerancePolicy
from graphport._bundle.bundle import Bundle, Verdict
from graphport._bundle.evidence import (
    Expectation,
    read_evidence,
)
from graphport._bundle.manifest import Check
from graphport._options import Request
from graphport._predictor import adapter_of
from graphport._support.memory import release_memory
from graphport._support.messages import RequestError, stage, track
from graphport._verify.scorecard import Scorecard


@dataclass(frozen=True)
class Reference:
    """The cases of a conversion, before the source has been run on them."""

    makers: Sequence[Callable[[], Case]]
    #: The original's results that a source bundle keeps, and how its network did against them.
    inherited: Sequence[Expectation] = ()
    checks: Sequence[Check] = ()


def choose_cases(job: ConversionJob) -> Reference:
    """Choose the cases. A bundle's network must first give the original's stored results."""
    model, plan, request = job.conversion.model, job.conversion.plan, job.conversion.request
    makers = job.adapter.cases(plan, request) if model.reference is not None else ()
    if not model.bundle:
        return Reference(makers)
    with stage("verify", "source", slow=True):
        earlier = adapter_of(job.task, model.bundle, Request())
        stored = stored_expectations(model.bundle)
        scorecard = Scorecard(earlier, stored=True)
        for expected in stored:
            case = Case(expected.name, None, expected.sample, keep=True, as_actual=True)
            scorecard.add(expected, earlier.expect(model.reference, case), "source")
        checks = scorecard.checks("the bundle keeps no results")
        Verdict(checks).require_no_fault("Convert the original source again.")
        # They go into the new bundle too, unless sizes, thresholds or limits have changed.
        unchanged = earlier.fingerprint() == job.adapter.fingerprint()
        unchanged = unchanged and not job.conversion.capabilities.rounding
    return Reference(makers, stored if unchanged else (), checks)


def source_expectations(
    job: ConversionJob, reference: Reference, graph: Graph
) -> Iterator[Expectation]:
    """The source's side of each case, made as it is read, so that memory stays flat."""
    policy = job.registry.sole(TolerancePolicy)
    expect = policy.start(job, graph.network) if policy else partial(_at_the_usual_limit, job)
    yield from reference.inherited
    costs = [getattr(make, "cost", 1) for make in reference.makers]
    for make, cost in zip(track(reference.makers, "inputs", costs), costs, strict=True):
        with stage("verify", "source", slow=True):
            if cost > costs[0]:  # the peak is likely to come now
                release_memory()
            case = make()
            needed = not reference.inherited if case.keep else job.options.verify
            expected = _unless_refused(expect, case) if needed else None
        if expected and case.keep:
            yield expected
        elif expected:
            yield replace(expected, use="private" if job.lossy and not case.optional else "once")
        del expected  # one case at a time


def stored_expectations(bundle: Bundle) -> list[Expectation]:
    """The source's results that ``bundle`` keeps."""
    if bundle.manifest.evidence is None:
        if bundle.single_file:
            raise RequestError(
                f"{bundle.path} is a single file, which keeps none of the source's results.",
                "Convert the source into a bundle to verify it elsewhere.",
            )
        raise RequestError(
            f"{bundle.path} keeps no results, since its source could not be run.",
            "Convert a source that has standard operators only.",
        )
    return read_evidence(bundle.file(bundle.manifest.evidence))


def _at_the_usual_limit(job: ConversionJob, case: Case) -> Expectation:
    seen = job.adapter.expect(job.conversion.model.reference, case)
    return Expectation.of(case.name, case.sample, seen.tensors, seen.results)


def _unless_refused(expect: Callable[[Case], Expectation], case: Case) -> Expectation | None:
    """None for an optional case that the source does not take."""
    if not case.optional:
        return expect(case)
    try:
        expected = expect(case)
    except MemoryError:
        raise
    except Exception:  # a source refuses an input with whatever error it likes
        return None
    tensors = (each for group in expected.tensors.values() for each in group.values())
    return None if any(np.isnan(each.values).any() for each in tensors) else expected
