"""From the verified FP32 build to one at a lower precision that keeps the accuracy budget."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace

from graphport import VerificationError
from graphport.graphs import all_nodes
from graphport.pipeline import compile_graph, postprocess, rewritten, verify
from graphport.plugin import (
    Attempt,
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
from graphport_quantize._candidates import CandidateSearch, Fallback, Settings, share_of
from graphport_quantize._comparator import (
    COMPILER_TOLERANCE,
    QuantizedComparator,
    Tolerances,
    at_precision,
    largest_gaps,
)
from graphport_quantize._stored import Stream
from graphport_quantize.accuracy import MOST_IN_HOLDOUT, AccuracyEvaluator, as_check
from graphport_quantize.options import BudgetOptions, SampleOptions
from graphport_quantize.samples import Samples


@dataclass(frozen=True)
class Setup:
    """What was settled before the export."""

    job: ConversionJob
    options: BudgetOptions
    samples: Samples
    #: None where a compiler's work cannot be measured here.
    meter: Meter | None
    calibrates: bool


def quantize(setup: Setup, fp32: Build, verified: Verification) -> tuple[Build, Verification]:
    """Calibrate, and try candidates until one keeps the budget on the holdout, on every backend."""
    job, reducer, max_drop = setup.job, setup.job.reducer, setup.options.max_drop
    assert reducer and setup.meter  # noqa: PT018
    examples = Stream(lambda case: job.adapter.network_feed(case.sample), verified.stored_cases)
    calibrated = _calibrate(setup, reducer, fp32, examples)
    if not job.options.verify:
        plain = Settings(calibrated.methods[0])
        build = compile_graph(job, _candidate_graph(job, reducer, fp32, calibrated, plain))
        checks = [*verify(job, build, ()).checks, _budget_not_run("--no-verify was given")]
        return build, replace(verified, checks=checks, budget=_budget(setup, calibrated, plain))

    fallback = Fallback(job.registry.fallback_backend(), job.workspace, fp32.interface)
    evaluator = _evaluator(setup, setup.meter, fp32, verified, fallback)
    feeds = setup.samples.calibration or examples
    search = CandidateSearch(
        fp32.graph.network.proto,
        calibrated,
        reducer.emulate,
        feeds,
        setup.meter,
        fallback,
        setup.options,
    )
    key = _cache_key(job, reducer, fp32)
    remembered, attempts = _earlier_search(job, key)
    misses: list[tuple[Settings, float]] = []
    tried: list[tuple[Measurement, Settings]] = []
    while settings := remembered or search.propose(misses):
        number = len(attempts) + 1
        graph = _candidate_graph(job, reducer, fp32, calibrated, settings)
        measured = [_measure_graph(job, reducer, evaluator, fallback, graph, number)]
        if evaluator.keeps_budget(measured[0]):
            build = compile_graph(job, graph)
            found, gaps = _compare(setup, setup.meter, build, verified)
            if Verdict(found.checks).status == "failed":
                return build, found
            targets = [each for each in build.runnable if not _is_measured(each, reducer, fallback)]
            measured += _measure_targets(job, evaluator, build, targets, number)
        share = round(share_of(calibrated, settings.floats), 2)
        attempt = Attempt(method=settings.method, share=share, drop=measured[-1].drop)
        if evaluator.keeps_budget(measured[-1]):
            if job.cache:
                job.cache.keep(key, [settings.method, settings.floats, [*map(dict, attempts)]])
            results = {"measurements": tuple(measured), "attempts": (*attempts, attempt)}
            budget = _budget(setup, calibrated, settings).model_copy(
                update={**results, "gaps": gaps}
            )
            return build, _with_budget(found, budget)
        attempts.append(attempt)
        tried.append((measured[-1], settings))
        if not remembered:
            misses.append((settings, evaluator.needed_budget(measured[-1])))
        remembered = None

    best, settings = min(tried, key=lambda each: evaluator.needed_budget(each[0]))
    where = "" if best.backend == fallback.backend.name else f" on {best.backend}"
    raise evaluator.missed(
        best,
        f"No {reducer.name} model {{keeps}} the budget of {max_drop:g}{where}. The best of "
        f"{len(attempts)} had {share_of(calibrated, settings.floats):.0f}% of the "
        f"multiply-accumulates reduced and {len(settings.floats)} layers returned to float",
        "Check that the calibration samples are typical and give more, allow a larger "
        "--max-drop or a lower --min-share, or use a higher precision.",
    )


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

    fallback = Fallback(job.registry.fallback_backend(), job.workspace, fp32.interface)
    evaluator = _evaluator(setup, setup.meter, fp32, verified, fallback)
    found, gaps = _compare(setup, setup.meter, build, verified)
    if Verdict(found.checks).status == "failed":
        return build, found
    measured = _measure_targets(job, evaluator, build, build.runnable, 1)
    if not evaluator.keeps_budget(last := measured[-1]):
        raise evaluator.missed(
            last,
            f"No {job.options.precision} model {{keeps}} the budget of {max_drop:g} "
            f"on {last.backend}",
            "Give more typical inputs, allow a larger --max-drop, or use a higher precision.",
        )
    budget = budget.model_copy(update={"measurements": tuple(measured), "gaps": gaps})
    return build, _with_budget(found, budget)


def _calibrate(
    setup: Setup, reducer: Reducer, fp32: Build, examples: Sequence[Tensors]
) -> Reduction:
    network = fp32.graph.network.proto
    # After NMS, one swap of two near scores moves whole rows, though nothing is lost.
    selects = any(node.op_type == "NonMaxSuppression" for node in all_nodes(network))
    if selects and setup.job.options.verify and setup.meter and not setup.meter.estimates:
        raise RequestError(
            f"This graph holds NMS, so the cost of {reducer.name} cannot be told from "
            "its tensors, and nothing says how to read them as detections.",
            "Convert the checkpoint or a graph that ends before NMS, or give --no-verify.",
        )
    sources = [setup.samples.calibration, *([] if reducer.needs_samples else [examples])]
    places = [(source, index) for source in sources for index in range(len(source))]
    batches = Stream(lambda place: stacked([place[0][place[1]]], fp32.interface), places)
    with stage("calibrate", reducer.name, slow=True):
        calibrated = reducer.calibrate(network, fp32.graph.conversion, batches)
        share = share_of(calibrated, ()) if calibrated.layers else 0
        if not share or share < setup.options.min_share:
            reasons = "; ".join(f"{n}: {why}" for n, why in list(calibrated.pinned.items())[:3])
            raise VerificationError(
                f"Only {share:.0f}% of this network can be taken to {reducer.name} "
                f"({reasons or 'it has no layer that could be'}).",
                "Use a higher precision" + (", or a lower --min-share." if share else "."),
            )
    return calibrated


def _evaluator(
    setup: Setup, meter: Meter, fp32: Build, verified: Verification, fallback: Fallback
) -> AccuracyEvaluator:
    """On the holdout, or without one on verification's cases."""
    holdout = setup.samples.holdout[:MOST_IN_HOLDOUT]
    items = holdout or [case.sample for case in verified.stored_cases]
    with stage("budget", "fp32", slow=True), fallback.open(fp32.graph.network.proto) as session:
        evaluator = AccuracyEvaluator(
            meter, setup.job.adapter, items, session, not holdout, setup.options.max_drop
        )
        evaluator.require_evidence(setup.calibrates)
    return evaluator


def _candidate_graph(
    job: ConversionJob, reducer: Reducer, fp32: Build, calibrated: Reduction, settings: Settings
) -> Graph:
    with stage("reduce", reducer.name):
        proto = calibrated.build(settings.method, settings.floats)
        network = rewritten(fp32.graph.network, "reduce", reducer.name, proto)
    return postprocess(job, network)


def _measure_graph(
    job: ConversionJob,
    reducer: Reducer,
    evaluator: AccuracyEvaluator,
    fallback: Fallback,
    graph: Graph,
    number: int,
) -> Measurement:
    """On the fallback backend, so that no candidate is compiled in vain."""
    proto, emulate = graph.portable or graph.proto, reducer.emulate
    contract = None if graph.portable else job.contract
    with (
        stage("budget", "holdout", slow=True),
        fallback.open(emulate(proto) if emulate else proto, contract) as session,
    ):
        return evaluator.measure(session, fallback.backend.name, number, bool(emulate))


def _is_measured(target: Target, reducer: Reducer, fallback: Fallback) -> bool:
    """Whether ``_measure_graph`` has made this very run."""
    names = {name for options in target.backend.options for name in options.model_fields}
    values = {**target.request.inherited, **target.request.given}
    alike = target.backend is fallback.backend and not any(map(values.get, names))
    return alike and not reducer.emulate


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
    setup: Setup, meter: Meter, build: Build, verified: Verification
) -> tuple[Verification, dict[str, dict[str, float]]]:
    """The FP32 checks and those at the lower precision, and the largest gaps to record."""
    private = {case.name for case in verified.cases if case.use == "private"}
    tolerances = Tolerances(meter, {}, _tolerance(setup.job), setup.options.max_drop, private)
    comparators: dict[str, QuantizedComparator] = {}

    def comparator(backend: str) -> QuantizedComparator:
        return comparators.setdefault(backend, QuantizedComparator(tolerances, backend))

    found = verify(setup.job, build, track(verified.cases), comparator)
    count = len(found.checks) - len(build.not_run)  # those of idle backends come last
    checks = [
        *at_precision(setup.job.conversion.model.precision, verified.checks),
        *at_precision(build.interface.precision, found.checks[:count]),
        *found.checks[count:],
    ]
    advice = (
        "Give typical inputs to calibrate with, keep layers in float, or use a higher precision."
    )
    return replace(found, checks=checks, advice=advice), largest_gaps(comparators.values())


def _with_budget(found: Verification, budget: Budget) -> Verification:
    checks = [as_check(each, budget.max_drop) for each in budget.measurements]
    return replace(found, checks=[*found.checks, *checks], budget=budget)


def _budget(setup: Setup, calibrated: Reduction, settings: Settings) -> Budget:
    return Budget(
        max_drop=setup.options.max_drop,
        method=settings.method,
        calibration_samples=len(setup.samples.calibration),
        share=round(share_of(calibrated, settings.floats), 2),
        float_layers={**dict.fromkeys(settings.floats, "costs accuracy"), **calibrated.pinned},
        tolerance=_tolerance(setup.job),
    )


def _tolerance(job: ConversionJob) -> float:
    declared = job.conversion.capabilities.tolerance
    return max(declared or 0, job.reducer.tolerance if job.reducer else 0) or COMPILER_TOLERANCE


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
    return Check(name="budget", status="not run", detail=reason)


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


def _earlier_search(job: ConversionJob, key: list[object]) -> tuple[Settings | None, list[Attempt]]:
    """Its choice, which is measured again like any other, and the misses before it."""
    if not (job.cache and (found := job.cache.restore(key))):
        return None, []
    method, floats, attempts = found
    return Settings(method, tuple(floats)), [Attempt(**each) for each in attempts]
