"""The ``batch`` command: handing the jobs that are not done to an executor."""

from __future__ import annotations

import os
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from graphport.plugin import Executor, GraphportError, Job, Registry, Request, Shell, explain, stage
from graphport_batch._job import Outcome, RecipeJob
from graphport_batch._plugin import BatchOptions
from graphport_batch._recipe import read_recipe

_MOST_WORKERS = 4
_STYLES = {"verified": "green", "not verified": "yellow", "to do": "yellow"}


def main(shell: Shell, registry: Registry, /, recipe: str, **options: Any) -> int:
    work = Batch(registry, Path(recipe), options)
    outcomes: dict[RecipeJob, Outcome] = {}
    for job, outcome in work.outcomes():
        outcomes[job] = outcome
        if outcome.seconds or outcome.error:
            print(f"{len(outcomes)}/{len(work.jobs)} {outcome.status}: {job.name}", file=sys.stderr)
    ordered = [(job, outcomes[job]) for job in work.jobs]
    counts = Counter(outcome.status for _, outcome in ordered)
    if shell.as_json:
        shell.json([_as_json(job, outcome) for job, outcome in ordered])
    else:
        title = ", ".join(f"{count} {status}" for status, count in counts.items())
        shell.table(f"Jobs: {title}", [_row(job, outcome) for job, outcome in ordered], **_STYLES)
    return int("failed" in counts)


def run_here(jobs: Sequence[Job], workers: int, request: Request) -> Iterator[tuple[Job, object]]:
    """Each thread only waits for a job's process."""
    threads = ThreadPoolExecutor(workers)
    # Two engines that are built at once would spoil each other's timings.
    lane = ThreadPoolExecutor(1)

    def in_turn(job: Job) -> object:
        return threads.submit(job).result()

    try:
        futures = {
            lane.submit(in_turn, job) if job.needs_gpu else threads.submit(job): job for job in jobs
        }
        yield from ((futures[each], each.result()) for each in as_completed(futures))
    finally:
        for pool in (lane, threads):
            pool.shutdown(wait=False, cancel_futures=True)


class Batch:
    def __init__(self, registry: Registry, recipe: Path, options: Mapping[str, Any]) -> None:
        self._registry = registry
        with stage("request"):
            self._request = registry.request("batch", options)
            self._asked = asked = self._request.read(BatchOptions)
            self._executor = registry.get(Executor, asked.executor)
            registry.refuse_unread(
                self._request, "batch", [self._executor], f"--executor {asked.executor}"
            )
        with stage("recipe"):
            self.jobs = read_recipe(recipe, registry, trusted=asked.trust_recipe)

    def outcomes(self) -> Iterator[tuple[RecipeJob, Outcome]]:
        """Each job once, as it ends."""
        waiting = {}
        for job in self.jobs:
            if not self._asked.force and (earlier := job.earlier_outcome()):
                yield job, earlier
            elif self._asked.dry_run:
                problem = job.problem(self._registry)
                yield job, Outcome("failed" if problem else "to do", error=problem)
            else:
                waiting[job.name] = job
        if not waiting:
            return
        usual = min(_MOST_WORKERS, max(1, (os.cpu_count() or 1) // 2))
        workers = min(self._asked.workers or usual, len(waiting))
        left = GraphportError("The executor has ended without this job.", "Run the batch again.")
        untouched = len(waiting)
        try:
            with stage("batch", self._executor.name):
                for ended, result in self._executor.run(
                    [*waiting.values()], workers, self._request
                ):
                    yield waiting.pop(ended.name), _as_outcome(result)
        except GraphportError as error:
            if len(waiting) == untouched:
                raise
            left = error
        for job in waiting.values():
            yield job, Outcome("failed", error=left)


def _as_outcome(result: object) -> Outcome:
    if isinstance(result, Outcome):
        return result
    assert isinstance(result, BaseException), "an executor gives an outcome or an exception"
    return Outcome("failed", error=explain(result))


def _row(job: RecipeJob, outcome: Outcome) -> tuple[str, str, str]:
    time = "done before" if outcome.skipped else f"{outcome.seconds:.0f} s" * bool(outcome.seconds)
    why = str(outcome.error or outcome.detail)
    return outcome.status, time, f"{job.name}  from {job.source}\n{why}".rstrip()


def _as_json(job: RecipeJob, outcome: Outcome) -> dict[str, Any]:
    return {
        "source": job.source,
        "output": str(job.output),
        "options": job.options,
        "gpu": job.needs_gpu,
        "status": outcome.status,
        "skipped": outcome.skipped,
        "seconds": round(outcome.seconds, 1),
        **(outcome.error.to_json() if outcome.error else {}),
    }
