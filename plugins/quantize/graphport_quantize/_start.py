"""Before the export: what a job's precision needs, and which of its options have a use."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from graphport.plugin import (
    Backend,
    Build,
    ConversionJob,
    Record,
    Reducer,
    Request,
    RequestError,
    Verification,
    flag,
    note,
)
from graphport_quantize._quantize import Setup, calibrates, measure_compiler, quantize
from graphport_quantize.options import BudgetOptions
from graphport_quantize.samples import Samples, gather, too_few_to_split, user_inputs


def start(job: ConversionJob) -> Callable[[Build, Verification], tuple[Build, Verification]] | None:
    """The search for a lossy job: ``quantize`` with a reducer, and else ``measure_compiler``."""
    _refuse_idle_options(job)
    if not job.lossy:
        return None
    obstacle = _why_not_measured(job)
    if obstacle and (job.reducer or job.conversion.capabilities.tolerance):
        raise obstacle
    request = job.conversion.request
    runs = job.reducer or any(_runs_here(job, backend) for backend in job.backends)
    make_meter = job.task.meter if runs and not obstacle else None
    samples = _samples(job, measures=bool(make_meter) and job.options.verify)
    meter = make_meter(job.adapter, request) if make_meter else None
    setup = Setup(job, samples, meter)
    return partial(quantize if job.reducer else measure_compiler, setup)


def _why_not_measured(job: ConversionJob) -> RequestError | None:
    model, precision = job.conversion.model, job.options.precision
    if model.reference is None:
        why = "; ".join(check.detail for check in model.checks if check.status == "not run")
        return RequestError(
            f"{precision} is made by running the model, and it cannot be run here: {why}.",
            "Use fp32, or convert the original checkpoint.",
        )
    if job.task.meter is None:
        return RequestError(
            f"The {job.task.name} task cannot measure what {precision} costs.",
            "Use --precision fp32, on a backend that computes in it.",
        )
    return None


def _runs_here(job: ConversionJob, backend: Backend) -> bool:
    prepared = job.options.prepare_only and backend.prepare
    return not prepared and backend.availability(job.conversion.request).can_run


def _samples(job: ConversionJob, measures: bool) -> Samples:
    registry, conversion, adapter = job.registry, job.conversion, job.adapter
    if not calibrates(job):
        if not (job.reducer or measures):
            return Samples(())
        if not (paths := user_inputs(conversion, adapter)):
            note(
                f"You gave no inputs, so {job.options.precision} is tried on built-in examples "
                "only, which say little about your data. Give your own with --images."
            )
            return Samples(())
        if few := too_few_to_split(paths, adapter):  # all then serve both ends
            return replace(gather(registry, conversion, adapter, hold_out=False), holdout=few)
    return gather(registry, conversion, adapter, hold_out=measures)


def _refuse_idle_options(job: ConversionJob) -> None:
    request, precision = job.conversion.request, job.options.precision
    others = _names(job.registry.all(Reducer)) - _names(job.records)
    budget = {*BudgetOptions.model_fields, "annotations"}
    samples = {"count", "calibration"}
    if not job.lossy:
        idle = {*budget, *samples, *others, "seed", "dataset_config"}
        if precision == "fp32":
            _refuse(request, idle, "at fp32", "Add --precision")
        _refuse(request, idle, f"for a source that is {precision} already")
    elif not job.reducer:
        _refuse(request, {"min_share", *others}, "where the backend's compiler quantizes")
        if not any(_runs_here(job, backend) for backend in job.backends):
            _refuse(request, budget, "where the backend's compiler quantizes, and cannot run here")
    if not job.options.verify:
        _refuse(request, budget, "with --no-verify, which does not measure the loss")
    if not calibrates(job):
        _refuse(request, samples, f"at {precision}", "Use --precision int8")
    _refuse(request, others, f"at {precision}")


def _names(records: Iterable[Record]) -> set[str]:
    return {name for record in records for each in record.options for name in each.model_fields}


def _refuse(request: Request, names: set[str], when: str, other_way: str = "") -> None:
    if idle := [flag(name, value) for name, value in request.given.items() if name in names]:
        verb, them = ("has", "it") if len(idle) == 1 else ("have", "them")
        fix = f"{other_way}, or leave {them} out." if other_way else f"Leave {them} out."
        raise RequestError(f"{', '.join(idle)} {verb} no effect {when}.", fix)
