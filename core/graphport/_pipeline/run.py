"""The stages of a conversion in their order. Nothing is published unless its checks hold."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from graphport._api.stages import (
    Build,
    ConversionJob,
    Graph,
    PrecisionSearch,
    Reporter,
    Search,
    Verification,
)
from graphport._bundle.bundle import Bundle
from graphport._bundle.destination import Destination
from graphport._bundle.verdict import Verdict
from graphport._pipeline.build import compile_graph, verify
from graphport._pipeline.graph import export, postprocess
from graphport._pipeline.publish import Work, failed_destination, keep_failed, publish
from graphport._support.errors import VerificationError
from graphport._support.files import depends_on
from graphport._support.progress import collect_notes, stage
from graphport._verify.reference import choose_cases, run_source


def run(job: ConversionJob, destination: Destination, notes: Sequence[str]) -> Bundle:
    with stage("request"):  # wrong inputs are refused before the wait for the export
        destination.refuse_overwriting(job.conversion.model.files)
        for path in job.conversion.model.files or [None]:
            depends_on(path)
        place_for_failure = failed_destination(job, destination)
        reference = choose_cases(job)
        search = _start_search(job)

    network = _cached_export(job)
    graph = postprocess(job, network)
    # A lossy model starts from an exact one, which the fallback backend verifies.
    build = compile_graph(replace(job, backends=()) if search else job, graph)
    verification = verify(job, build, run_source(job, reference, graph))
    try:
        _require_passed(job, build, verification)
        if search:
            build, verification = search(build, verification)
            _require_passed(job, build, verification)
    except VerificationError as error:
        work = Work(job, build, verification, reference.checks, notes)
        kept = keep_failed(work, error, place_for_failure) if place_for_failure else None
        error.fix = f"{kept or 'Nothing was written.'} {error.fix}"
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


def _require_passed(job: ConversionJob, build: Build, verification: Verification) -> None:
    try:
        Verdict(verification.checks).require_no_fault(verification.advice)
    except VerificationError as error:
        for reporter in job.registry.all(Reporter):
            if reporter.explain and verification.failure:
                error.cause += f"\n{reporter.explain(job, build, verification.failure)}"
        raise
