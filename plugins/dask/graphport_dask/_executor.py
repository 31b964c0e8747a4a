"""Sending jobs to workers. Dask itself gives a dead worker's job to another."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from types import SimpleNamespace
from typing import Any
from uuid import uuid4

from distributed import Client, KilledWorker, Scheduler, SpecCluster, Worker, wait
from distributed.http.routing import RoutingApplication

from graphport.plugin import GraphportError, Job, Request, RequestError, UnavailableError, brief
from graphport_dask._options import DaskOptions

#: The resource that a worker with a GPU declares.
_GPU = "GPU"
_CONNECT_SECONDS, _POLL_SECONDS = 15, 1


def run(jobs: Sequence[Job], workers: int, request: Request) -> Iterator[tuple[Job, object]]:
    options = request.read(DaskOptions)
    if options.scheduler and "workers" in request.given:
        raise RequestError("--workers does not apply to a running cluster.", "Leave it out.")
    with ExitStack() as stack:
        client = stack.enter_context(_connect(options.scheduler or _local(stack, workers)))
        pending = {}
        for place, job in enumerate(jobs):
            needs = {_GPU: 1} if job.needs_gpu else None
            key = f"graphport-{uuid4().hex}"
            pending[client.submit(job, key=key, resources=needs, priority=-place)] = job
        # When each kind of job, with a GPU or without, last had a worker that could take it.
        served = dict.fromkeys((False, True), time.monotonic())
        while pending:
            with suppress(TimeoutError, asyncio.TimeoutError):
                wait(list(pending), _POLL_SECONDS, return_when="FIRST_COMPLETED")
            for future in [each for each in pending if each.done()]:
                yield pending.pop(future), _result(future)
            served |= dict.fromkeys(_kinds_served(client), time.monotonic())
            for future, job in list(pending.items()):
                if time.monotonic() - served[job.needs_gpu] > options.worker_wait:
                    future.cancel()
                    yield pending.pop(future), _unserved(job, options)


class _NoPorts:
    """Any user of the machine could send work to a port. Dask has no switch for its web server."""

    def start_http_server(self, routes: Any, *arguments: Any, **settings: Any) -> None:
        self.http_application = RoutingApplication(routes)
        self.http_server = SimpleNamespace(port=0, address="", stop=lambda: None)


class _Scheduler(_NoPorts, Scheduler):  # type: ignore[misc]
    pass


class _Worker(_NoPorts, Worker):  # type: ignore[misc]
    pass


def _local(stack: ExitStack, workers: int) -> Any:
    """One worker takes the jobs for this machine's GPU. If there is none, the backend says so."""
    settings = {"protocol": "inproc", "dashboard": False}
    scheduler = {"cls": _Scheduler, "options": settings}
    each = {**settings, "nthreads": 1}
    # The work is done in the jobs' own processes, so these workers can be threads.
    specs = {
        number: {"cls": _Worker, "options": {**each, "resources": {_GPU: int(not number)}}}
        for number in range(workers)
    }
    return stack.enter_context(SpecCluster(specs, scheduler, silence_logs=logging.ERROR))


def _connect(cluster: Any) -> Any:
    try:
        return Client(cluster, timeout=_CONNECT_SECONDS)
    except (OSError, ValueError) as error:
        raise UnavailableError(
            f"No Dask scheduler answers at {cluster}. {brief(error)}",
            "Check --scheduler, or leave it out for a cluster on this machine.",
        ) from error


def _kinds_served(client: Any) -> set[bool]:
    workers = client.sync(client.scheduler.identity)["workers"].values()
    gpus = {worker["resources"].get(_GPU, 0) >= 1 for worker in workers}
    return gpus | {False} if gpus else set()


def _result(future: Any) -> object:
    try:
        return future.result()
    except KilledWorker:
        return GraphportError(
            "Each worker that took this job has died.", "Give the workers more memory."
        )
    except Exception as error:
        return GraphportError(
            f"The cluster could not run this job. {brief(error)}",
            "Check that its scheduler is up, and that it and every worker have this graphport.",
        )


def _unserved(job: Job, options: DaskOptions) -> UnavailableError:
    waited = f"for {options.worker_wait:g} s (--worker-wait)"
    if job.needs_gpu:
        return UnavailableError(
            f"The cluster has had no worker with a GPU {waited}.",
            f"Start one with `--resources {_GPU}=1`, or set gpu = false in the recipe.",
        )
    return UnavailableError(f"The cluster has had no worker {waited}.", "Start some.")
