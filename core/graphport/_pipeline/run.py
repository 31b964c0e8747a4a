"""The stages of a conversion in their order. Nothing is published unless its checks hold."""

from collections.abc import Sequence
from dataclasses import replace

from graphport._api.stages import (
    ConversionJob,
    Graph,
    PrecisionSearch,
    Reporter,
    Search,
    Work,
)
from graphport._bundle.bundle import Bundle, Verdict
from graphport._bundle.destination import Destination
from graphport._pipeline.build import compile_graph, verify
from graphport._pipeline.graph import export, postprocess
from graphport._pipeline.publish import publish
from graphport._support.files import depends_on
from graphport._support.messages import VerificationError, collect_notes, stage
from graphport._verify.reference import choose_cases, source_expectations


def run(job: ConversionJob, destination: Destination, notes: Sequence[str]) -> Bundle:
    """``notes`` grows as the stages make them, and goes into the manifest."""
    with stage("request"):  # wrong inputs are refused before the wait for the export
        destination.refuse_overwriting(job.conversion.model.files)
        for path in job.conversion.model.files or [None]:
            depends_on(path)
        reference = choose_cases(job)
        search = _start_search(job)

    network = _cached_export(job)
    graph = postprocess(job, network)
    # A search starts from an exact model. With no backend, the fallback verifies that.
    build = compile_graph(replace(job, backends=()) if search else job, graph)
    verification = verify(job, build, source_expectations(job, reference, graph))
    try:
        Verdict(verification.checks).require_no_fault(verification.advice)
        if search:
            build, verification = search(build, verification)
            Verdict(verification.checks).require_no_fault(verification.advice)
    except VerificationError as error:
        _report(error, Work(job, build, verification, reference.checks, notes), destination)
        raise
    return publish(Work(job, build, verification, reference.checks, notes), destination)


def _start_search(job: ConversionJob) -> Search | None:
    record = job.registry.sole(PrecisionSearch)
    if job.lossy and not record:
        raise job.registry.lacks(f"plugin that measures the loss of {job.options.precision}")
    return record.start(job) if record else None


def _cached_export(job: ConversionJob) -> Graph:
    if job.cache and (network := job.cache.restore_network(job)):
        return network
    with collect_notes() as notes:
        network = export(job)
    if job.cache:
        job.cache.keep_network(job, network, notes)
    return network


def _report(error: VerificationError, work: Work, destination: Destination) -> None:
    reporters, kept = work.job.registry.all(Reporter), None
    if failure := work.verification.failure:
        places = [each.explain(work, failure, error.cause) for each in reporters if each.explain]
        error.cause = "\n".join([error.cause, *places])
    for keep_failed in filter(None, (each.keep_failed for each in reporters)):
        kept = keep_failed(work, destination, error.cause) or kept
    error.fix = f"{kept or 'Nothing was written.'} {error.fix}"
