"""Timing one backend of a bundle, from a decoded input to its result."""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from graphport.plugin import (
    Adapter,
    Extent,
    RequestError,
    Session,
    in_parallel,
    load_plugins,
    open_bundle,
    stage,
)
from graphport_tune._plugin import BenchOptions

PARTS = ("preprocess", "network", "postprocess", "total")
_SECONDS, _FEWEST_RUNS, _MOST_RUNS = 2, 20, 1000
_SECONDS_A_SIDE, _FEWEST_LAPS, _MOST_LAPS = 0.8, 3, 60


@dataclass(frozen=True)
class Latency:
    """In milliseconds for each call."""

    median: float
    p90: float
    p99: float


@dataclass(frozen=True)
class Timing:
    backend: str
    threads: int | None
    batch: int
    #: The shapes that the graph was fed, without repeats.
    shapes: list[str]
    runs: int
    warmup: int
    open_ms: float
    first_call_ms: float
    latency_ms: dict[str, Latency]
    inputs_per_second: float
    #: Of the whole process, Python and the decoded inputs too. None where the system does not tell.
    peak_memory_mb: float | None


def time_bundle(path: Path, files: Sequence[Path], options: Mapping[str, Any]) -> Timing:
    """With no files, on the task's examples. Peak memory needs a process of its own."""
    with stage("open"):
        opened = open_bundle(load_plugins(), path, "bench", options)
        backend, request = opened.targets[0].backend, opened.targets[0].request
        adapter, asked = opened.adapter, request.read(BenchOptions)
        batch = _batch(opened.bundle.manifest.batch, asked.batch)
        items = [adapter.read(file) for file in files] or adapter.examples()
        if not items:
            raise RequestError("This kind of model has no examples.", "Name inputs to time it on.")
    start = perf_counter()
    runner = opened.start()
    open_seconds = perf_counter() - start
    with stage("bench", backend.name), closing(runner):
        session = opened.session(runner)
        stream, shapes = cycle(items), set[str]()

        def call() -> list[float]:
            return _timed_call(adapter, session, list(islice(stream, batch)), shapes)

        a_round = -(-len(items) // batch)  # a runtime may prepare itself for each new shape
        warm = [call() for _ in range(max(asked.warmup, a_round) if asked.warmup else 0)]
        calls = [call() for _ in range(asked.runs or 0)]
        end = perf_counter() + _SECONDS
        while not asked.runs and len(calls) < (
            _MOST_RUNS if perf_counter() < end else _FEWEST_RUNS
        ):
            calls += [call() for _ in range(a_round)]
    milliseconds, memory = 1000 * np.array(calls), _peak_memory()
    figures = np.percentile(milliseconds, [50, 90, 99], axis=0).round(4).T.tolist()
    return Timing(
        backend=backend.name,
        threads=request.threads,
        batch=batch,
        shapes=sorted(shapes),
        runs=len(calls),
        warmup=len(warm),
        open_ms=round(1000 * open_seconds, 1),
        first_call_ms=round(1000 * (warm or calls)[0][-1], 1),
        latency_ms={part: Latency(*each) for part, each in zip(PARTS, figures, strict=True)},
        inputs_per_second=round(1000 * batch / float(milliseconds[:, -1].mean()), 2),
        peak_memory_mb=round(memory / 1e6, 1) if memory else None,
    )


class Side:
    """One of the models in a race. Once made, it has seen each shape that it will be timed on."""

    def __init__(
        self, adapter: Adapter, session: Session, batch: Extent | None, files: Sequence[Path]
    ) -> None:
        self._adapter, self._session = adapter, session
        items, size = list(map(adapter.read, files)), _batch(batch, None)
        stream = cycle(items)
        self._calls = [list(islice(stream, size)) for _ in items[::size]]
        list(in_parallel(self._call, self._calls))

    def lap(self) -> list[float]:
        return list(map(self._call, self._calls))

    def _call(self, items: Sequence[Any]) -> float:
        return _timed_call(self._adapter, self._session, items, set())[-1]


def race(sides: Sequence[Side]) -> list[float]:
    """Each side's milliseconds for a call: the mean over the inputs of the best of some laps.

    The sides take turns, so that a busy spell of the machine does not pass for a slow model.
    Not from call to call, since a runtime's threads keep the cores busy for a while after one.
    """
    laps: list[list[list[float]]] = []
    end = perf_counter() + _SECONDS_A_SIDE * len(sides)
    while len(laps) < (_MOST_LAPS if perf_counter() < end else _FEWEST_LAPS):
        laps.append([side.lap() for side in sides])
    return list((1000 * np.min(laps, axis=0).mean(axis=1)).tolist()) if sides else []


def _timed_call(
    adapter: Adapter, session: Session, items: Sequence[Any], shapes: set[str]
) -> list[float]:
    start = perf_counter()
    samples = [adapter.prepare(item) for item in items]
    feeds = [adapter.feed(sample) for sample in samples]
    prepared = perf_counter()
    outputs = session.run(feeds)
    ran = perf_counter()
    for each, sample in zip(outputs, samples, strict=True):
        adapter.interpret(each, sample)
    end = perf_counter()
    shapes.update(" and ".join("x".join(map(str, a.shape)) for a in f.values()) for f in feeds)
    return [prepared - start, ran - prepared, end - ran, end - start]


def _batch(taken: Extent | None, asked: int | None) -> int:
    taken = taken or Extent(1, 1)
    if asked and taken.clamp(asked) != asked:
        raise RequestError(
            f"This bundle takes a batch of {taken}, not {asked}.",
            f"Leave --batch out, or convert the source again with --batch {asked}.",
        )
    return asked or taken.low


def _peak_memory() -> int | None:
    """The most bytes that this process has held, where the system tells."""
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with suppress(OSError):  # Linux's getrusage starts from the peak of the parent
        if found := re.search(rb"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_bytes()):
            return int(found[1]) * 1024
    return None
