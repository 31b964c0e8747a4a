"""From the verified FP32 build to one at a lower precision that keeps the accuracy budget."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace

from graphport import VerificationError
from graphport.graphs import all_nodes
from graphport.pipeline import Expectation, compile_graph, postprocess, rewritten, verify
from graphport.plugin import (
    Attempt,
    Backend,
    Budget,
    Build,
    Check,
    ConversionJob,
    Graph,
    Measurement,
    Meter,
    Options,
    Reducer,
    Reduction,
    RequestError,
    Session,
    Target,
    Tensors,
    Verdict,
    Verification,
    stacked,
    stage,
    track,
)
from graphport_quantize._candidates import Candidate, CandidateSearch, share_of
from graphport_quantize._comparator import (
    COMPILER_TOLERANCE,
    Gaps,
    QuantizedComparator,
    Tolerances,
    at_precision,
    largest_gaps,
)
from graphport_quantize._runners import GraphRunner, started_once
from graphport_quantize._statistics import MARGIN
from graphport_quantize._stored import Stream
from graphport_quantize.accuracy import (
    BUDGET_CHECK,
    MOST_IN_HOLDOUT,
    AccuracyEvaluator,
    as_check,
    describe,
)
from graphport_quantize.options import BudgetOptions, SampleOptions
from graphport_quantize.samples import Samples


@dataclass(frozen=True)
class Setup:
    """What was settled before the export."""

    job: ConversionJob
    samples: Samples
    #: None where a compiler's work cannot be measured here.
    meter: Meter | None

    @property
    def options(self) -> BudgetOptions:
        return self.job.conversion.request.read(BudgetOptions)

    @property
    def calibrates(self) -> bool:
        return calibrates(self.job)


def calibrates(job: ConversionJob) -> bool:
    """Whether the model is fitted to samples, which must then be the user's."""
    if job.reducer:
        return job.reducer.needs_samples
    return job.options.precision not in ("fp32", "fp16", "bf16", job.conversion.model.precision)


@dataclass(frozen=True)
class _Trial:
    """How one candidate did."""

    candidate: Candidate
    build: Build
    #: On each backend, up to the first miss.
    measurements: Sequence[Measurement]
    #: None if it missed the budget, and was not compared with the source.
    found: Verification | None = None
    gaps: Gaps = field(default_factory=dict)


def quantize(setup: Setup, fp32: Build, verified: Verification) -> tuple[Build, Verification]:
    """Calibrate, and try candidates until one keeps the budget on the holdout, on every backend."""
    job, reducer, meter = setup.job, setup.job.reducer, setup.meter
    assert reducer and meter  # noqa: PT018
    examples = Stream(lambda case: job.adapter.network_feed(case.sample), verified.stored_cases)
    if job.options.verify:
        _refuse_nms(setup, fp32)
    reduction = _calibrate(setup, reducer, fp32, examples)
    if not job.options.verify:
        plain = Candidate(reduction.methods[0])
        build = compile_graph(job, _candidate_graph(job, reducer, fp32, reduction, plain))
        checks = [*verify(job, build, ()).checks, _budget_not_run("--no-verify was given")]
        return build, replace(verified, checks=checks, budget=_budget(setup, reduction, plain))

    runner = GraphRunner(job.registry.fallback_backend(), job.workspace, fp32.interface)
    evaluator = _evaluator(setup, meter, fp32, verified, runner)
    network, feeds = fp32.graph.network.proto, setup.samples.calibration or examples
    search = CandidateSearch(
        network, reduction, reducer.emulate, feeds, meter, runner, setup.options
    )
    key = _cache_key(job, reducer, fp32) if job.cache else []
    remembered, attempts = _earlier_search(job, key)
    trials: list[_Trial] = []
    candidate = remembered or search.propose([])
    while candidate:
        graph = _candidate_graph(job, reducer, fp32, reduction, candidate)
        trial = _try(setup, evaluator, runner, verified, candidate, graph, len(attempts) + 1)
        if trial.found and Verdict(trial.found.checks).status == "failed":
            return trial.build, trial.found  # a fault, which no other candidate would mend
        share, last = round(share_of(reduction, candidate.floats), 2), trial.measurements[-1]
        attempts.append(Attempt(method=candidate.method, share=share, drop=last.drop))
        if trial.found and evaluator.keeps_budget(last):
            if job.cache:
                job.cache.keep(
                    key, [candidate.method, candidate.floats, [*map(dict, attempts[:-1])]]
                )
            budget = _budget(setup, reduction, candidate).model_copy(
                update={"attempts": (*attempts,)}
            )
            return trial.build, _with_budget(trial.found, budget, trial.measurements, trial.gaps)
        trials.append(trial)
        searched = trials[1:] if remembered else trials
        candidate = search.propose(
            [(t.candidate, evaluator.needed_budget(t.measurements[-1])) for t in searched]
        )

    best = min(trials, key=lambda each: evaluator.needed_budget(each.measurements[-1]))
    floats = best.candidate.floats
    summary = (
        f". That was the best of {len(attempts)} attempts, with {len(floats)} layers kept in FP32 "
        f"and {share_of(reduction, floats):.0f}% of the multiply-accumulates in {reducer.name}"
    )
    build, found = (best.build, best.found) if best.found else (fp32, verified)
    return build, _missed(setup, evaluator, found, best.measurements[-1], summary)


def _try(
    setup: Setup,
    evaluator: AccuracyEvaluator,
    runner: GraphRunner,
    verified: Verification,
    candidate: Candidate,
    graph: Graph,
    number: int,
) -> _Trial:
    """The budget is judged on the backends that are delivered.

    The fallback backend stands in for one that cannot run here, and for rounding that is emulated.
    """
    job, emulate = setup.job, setup.job.reducer and setup.job.reducer.emulate

    def on_fallback() -> Measurement:
        proto, contract = (graph.portable, None) if graph.portable else (graph.proto, job.contract)
        with (
            stage("budget", "holdout", slow=True),
            runner.open(emulate(proto) if emulate else proto, contract) as session,
        ):
            return evaluator.measure(session, runner.backend.name, number, bool(emulate))

    build = compile_graph(job, graph)
    plain = [each.backend.name for each in build.targets if _is_plain(each, runner.backend)]
    with started_once(build) as shared:
        others = [each for each in shared.runnable if emulate or each.backend.name not in plain]
        measured = [on_fallback()] if emulate or plain or build.not_run or not others else []
        if not all(map(evaluator.keeps_budget, measured)):
            return _Trial(candidate, build, measured)
        passed_on_fallback = bool(measured)
        measured += _measure_targets(job, evaluator, build, others, number)
        # A loss that only the backend has may be its fault, which the comparison then names.
        if not evaluator.keeps_budget(measured[-1]) and not (
            measured[-1].drop > setup.options.max_drop + MARGIN
            and (passed_on_fallback or on_fallback().drop < measured[-1].drop - MARGIN)
        ):
            return _Trial(candidate, build, measured)
        found, gaps = _compare(setup, shared, verified, bool(others and not emulate))
    return _Trial(candidate, build, measured, found, gaps)


def measure_compiler(
    setup: Setup, fp32: Build, verified: Verification
) -> tuple[Build, Verification]:
    """For a backend that quantizes or rounds in its own way: the budget, through its runner."""
    job, max_drop = setup.job, setup.options.max_drop
    build = compile_graph(job, fp32.graph, setup.samples.calibration if setup.calibrates else ())
    budget = Budget(
        max_drop=max_drop,
        method="compiler",
        calibration_samples=len(setup.samples.calibration) * setup.calibrates,
        share=None,
        float_layers={},
        tolerance=_tolerance(job),
    )
    if not (setup.meter and job.options.verify and build.runnable):
        declared = job.conversion.capabilities.tolerance
        checks = [*verified.checks, *_not_measured(job, build)]
        return build, replace(verified, checks=checks, budget=budget if declared else None)

    _refuse_nms(setup, fp32)
    runner = GraphRunner(job.registry.fallback_backend(), job.workspace, fp32.interface)
    evaluator = _evaluator(setup, setup.meter, fp32, verified, runner)
    with started_once(build) as shared:
        found, gaps = _compare(setup, shared, verified)
        if Verdict(found.checks).status == "failed":
            return build, found
        measured = _measure_targets(job, evaluator, build, shared.runnable, 1)
    if not evaluator.keeps_budget(measured[-1]):
        return build, _missed(setup, evaluator, found, measured[-1])
    return build, _with_budget(found, budget, measured, gaps)


def _refuse_nms(setup: Setup, fp32: Build) -> None:
    """After NMS, one swap of two near scores moves whole rows, though nothing is lost."""
    nodes = all_nodes(fp32.graph.network.proto)
    selects = any(node.op_type == "NonMaxSuppression" for node in nodes)
    if selects and setup.meter and not setup.meter.estimates:
        raise RequestError(
            f"This graph holds NMS, so the cost of {setup.job.options.precision} cannot be told "
            "from its tensors, and nothing says how to read them as detections.",
            "Convert the checkpoint or a graph that ends before NMS, or give --no-verify.",
        )


def _calibrate(
    setup: Setup, reducer: Reducer, fp32: Build, examples: Sequence[Tensors]
) -> Reduction:
    network = fp32.graph.network.proto
    sources = [setup.samples.calibration, *([] if reducer.needs_samples else [examples])]
    places = [(source, index) for source in sources for index in range(len(source))]
    batches = Stream(lambda place: stacked([place[0][place[1]]], fp32.interface), places)
    with stage("calibrate", reducer.name, slow=True):
        reduction = reducer.calibrate(network, fp32.graph.conversion, batches)
        share = share_of(reduction, ()) if reduction.layers else 0
        if not share or share < setup.options.min_share:
            reasons = "; ".join(f"{n}: {why}" for n, why in list(reduction.pinned.items())[:3])
            raise VerificationError(
                f"Only {share:.0f}% of this network can be converted to {reducer.name} "
                f"({reasons or 'none of its layers has such a form'}).",
                "Use a higher precision" + (", or a lower --min-share." if share else "."),
            )
    return reduction


def _evaluator(
    setup: Setup, meter: Meter, fp32: Build, verified: Verification, runner: GraphRunner
) -> AccuracyEvaluator:
    """On the holdout, or without one on verification's cases."""
    holdout = setup.samples.holdout[:MOST_IN_HOLDOUT]
    items = holdout or [case.sample for case in verified.stored_cases]
    with stage("budget", "fp32", slow=True), runner.open(fp32.graph.network.proto) as session:
        evaluator = AccuracyEvaluator(
            meter, setup.job.adapter, items, session, not holdout, setup.options.max_drop
        )
        evaluator.require_evidence(setup.calibrates)
    return evaluator


def _candidate_graph(
    job: ConversionJob, reducer: Reducer, fp32: Build, reduction: Reduction, candidate: Candidate
) -> Graph:
    with stage("reduce", reducer.name):
        proto = reduction.build(candidate.method, candidate.floats)
        network = rewritten(fp32.graph.network, "reduce", reducer.name, proto)
    return postprocess(job, network)


def _is_plain(target: Target, fallback: Backend) -> bool:
    """Whether it is the fallback backend with no options, which ``GraphRunner`` can stand for."""
    names = {name for options in target.backend.options for name in options.model_fields}
    values = {**target.request.inherited, **target.request.given}
    return target.backend is fallback and not any(map(values.get, names))


def _measure_targets(
    job: ConversionJob,
    evaluator: AccuracyEvaluator,
    build: Build,
    targets: Sequence[Target],
    number: int,
) -> list[Measurement]:
    """Through the files that will be delivered, up to the first backend that misses the budget."""
    measured = []
    for target in targets:
        with stage("budget", target.backend.name, slow=True), closing(target.open()) as runner:
            session = Session(runner, build.interface, job.contract)
            measured.append(evaluator.measure(session, target.backend.name, number))
        if not evaluator.keeps_budget(measured[-1]):
            break
    return measured


def _compare(
    setup: Setup, build: Build, verified: Verification, beside_fallback: bool = False
) -> tuple[Verification, Gaps]:
    """The FP32 checks and those at the lower precision, and the largest gaps to record.

    The user's inputs may all have one shape, and the built-in cases may lie far outside what was
    calibrated. So a quantized graph is held, ``beside_fallback``, to what that makes of each case.
    Any other model must be right for at least one case of each shape.
    """
    job, tolerance = setup.job, _tolerance(setup.job)
    assert setup.meter
    own = {case.name for case in verified.cases if case.use == "private"}
    tolerances = Tolerances(setup.meter, {}, tolerance, setup.options.max_drop, own)
    if beside_fallback:
        alone = replace(build, targets=(), not_run={})
        _, gaps = _run_comparators(job, alone, verified.stored_cases, tolerances)
        tolerances = replace(tolerances, on_fallback=gaps)
    elif not job.reducer or job.reducer.emulate:
        strict = not (job.reducer or setup.calibrates)
        limit = tolerance if strict else max(tolerance, COMPILER_TOLERANCE)
        feeds = ((case.name, job.adapter.feed(case.sample)) for case in verified.cases)
        shapes = {name: str([each.shape for each in feed.values()]) for name, feed in feeds}
        tolerances = replace(tolerances, shapes=shapes, at_each_shape=limit)
    found, gaps = _run_comparators(job, build, verified.cases, tolerances)
    idle = [c for c in found.checks if c.backend in build.not_run and c.status == "not run"]
    checks = [
        *at_precision(job.conversion.model.precision, verified.checks),
        *at_precision(build.interface.precision, (c for c in found.checks if c not in idle)),
        *idle,
    ]
    advice = (
        "Calibrate with typical inputs, keep layers in FP32 with --keep-float, "
        "or use a higher precision."
    )
    return replace(found, checks=checks, advice=advice), gaps


def _run_comparators(
    job: ConversionJob, build: Build, cases: Sequence[Expectation], tolerances: Tolerances
) -> tuple[Verification, Gaps]:
    comparators: dict[str, QuantizedComparator] = {}

    def comparator(backend: str) -> QuantizedComparator:
        return comparators.setdefault(backend, QuantizedComparator(tolerances, backend))

    return verify(job, build, track(cases), comparator), largest_gaps(comparators.values())


def _with_budget(
    found: Verification, budget: Budget, measurements: Sequence[Measurement], gaps: Gaps
) -> Verification:
    checks = [as_check(each, budget.max_drop) for each in measurements]
    budget = budget.model_copy(update={"measurements": tuple(measurements), "gaps": gaps})
    return replace(found, checks=[*found.checks, *checks], budget=budget)


def _missed(
    setup: Setup,
    evaluator: AccuracyEvaluator,
    found: Verification,
    best: Measurement,
    summary: str = "",
) -> Verification:
    """With a failed check of the budget."""
    shortfall = evaluator.shortfall(best)
    problem = "may lose" if shortfall else "loses"
    precision, measured = setup.job.options.precision, describe(best, setup.options.max_drop)
    detail = f"{precision.upper()} {problem} too much accuracy: {measured}{summary}"
    check = Check(name=BUDGET_CHECK, backend=best.backend, status="failed", detail=detail)
    lower = ", lower --min-share" if setup.job.reducer else ""
    advice = shortfall or (
        f"Give more inputs, and more typical ones. Or raise --max-drop{lower}, "
        "or use a higher precision."
    )
    return replace(found, checks=[*found.checks, check], advice=advice)


def _budget(setup: Setup, reduction: Reduction, candidate: Candidate) -> Budget:
    return Budget(
        max_drop=setup.options.max_drop,
        method=candidate.method,
        calibration_samples=len(setup.samples.calibration),
        share=round(share_of(reduction, candidate.floats), 2),
        float_layers={**dict.fromkeys(candidate.floats, "costs accuracy"), **reduction.pinned},
        tolerance=_tolerance(setup.job),
    )


def _tolerance(job: ConversionJob) -> float:
    able, reducer = job.conversion.capabilities, job.reducer
    if job.options.precision in able.own_precisions:  # which must be about as exact as ours
        reducer = job.registry.get(Reducer, job.options.precision)
    return max(able.tolerance or 0, reducer.tolerance if reducer else 0) or COMPILER_TOLERANCE


def _not_measured(job: ConversionJob, build: Build) -> list[Check]:
    if not job.options.verify:
        return [*verify(job, build, ()).checks, _budget_not_run("--no-verify was given")]
    usual = "its compiler has reduced it, and the loss cannot be measured for this source"
    reasons = {each.backend.name: usual for each in build.targets} | dict(build.not_run)
    why = f"the backend's compiler makes the {build.interface.precision} model itself"
    checks = [
        Check(name="results", backend=b, status="not run", detail=d) for b, d in reasons.items()
    ]
    return [*checks, _budget_not_run(why)]


def _budget_not_run(reason: str) -> Check:
    return Check(name=BUDGET_CHECK, status="not run", detail=reason)


def _cache_key(job: ConversionJob, reducer: Reducer, fp32: Build) -> list[object]:
    inputs = [options for options in job.task.options if options.names_inputs]
    classes: list[type[Options]] = [BudgetOptions, SampleOptions, *reducer.options, *inputs]
    return [
        reducer.name,
        hashlib.sha256(fp32.graph.network.proto.SerializeToString()).hexdigest(),
        [
            job.conversion.request.read(c).model_dump(mode="json", exclude_unset=True)
            for c in classes
        ],
        [job.adapter.fingerprint(), vars(job.conversion.capabilities)],
    ]


def _earlier_search(
    job: ConversionJob, key: list[object]
) -> tuple[Candidate | None, list[Attempt]]:
    """Its choice, which is measured again like any other, and the misses before it."""
    if not (job.cache and (found := job.cache.restore(key))):
        return None, []
    method, floats, attempts = found
    return Candidate(method, tuple(floats)), [Attempt(**each) for each in attempts]
