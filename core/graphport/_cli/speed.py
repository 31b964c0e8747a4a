"""The commands that time and tune, and the one that looks after the cache."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import graphport
from graphport._cache.store import Store
from graphport._cli.reports import Row, show_rows
from graphport._cli.terminal import Terminal
from graphport._machine import cpu_name
from graphport._progress import stage
from graphport._registry import Registry
from graphport._speed import bench as benching
from graphport._speed.timing import Timing

_SHAPES_SHOWN = 3


def tune(terminal: Terminal, registry: Registry, /, source: str, **options: Any) -> None:
    terminal.report(graphport.tune(source, **options))


def bench(
    terminal: Terminal,
    registry: Registry,
    /,
    source: str,
    inputs: Sequence[str] = (),
    **options: Any,
) -> None:
    results = benching.bench(registry, source, list(map(Path, inputs)), options)
    if terminal.as_json:
        backends = [
            asdict(each) if isinstance(each, Timing) else {"backend": name, "not_run": each.cause}
            for name, each in results.items()
        ]
        terminal.json({"source": source, "cpu": cpu_name(), "backends": backends})
        return
    terminal.print(f"CPU: {cpu_name()}")
    for name, each in results.items():
        rows = _timing_rows(each) if isinstance(each, Timing) else [("not run", each.cause)]
        show_rows(terminal, name, rows)


def cache(terminal: Terminal, registry: Registry, /, clear: bool = False) -> None:
    with stage("cache"):
        store = Store.from_environment()
        if clear:
            store.clear()
        sizes = [state.st_size for state in store.files().values()]
    if terminal.as_json:
        held = {"entries": len(sizes), "bytes": sum(sizes), "limit": store.limit}
        terminal.json({"folder": str(store.folder), **held})
    else:
        held_text = f"{len(sizes)} entries, {sum(sizes) / 1e6:.1f} of {store.limit / 1e6:g} MB"
        terminal.print(f"{store.folder}: {held_text}")


def _timing_rows(timing: Timing) -> list[Row]:
    def columns(*cells: object) -> str:
        return "".join(f"{cell:>10}" for cell in cells)

    shapes = ", ".join(timing.shapes[:_SHAPES_SHOWN])
    more = len(timing.shapes) - _SHAPES_SHOWN
    memory = timing.peak_memory_mb
    return [
        ("ms", columns("median", "p90", "p99")),
        *(
            (part, columns(*(f"{value:.2f}" for value in asdict(latency).values())))
            for part, latency in timing.latency_ms.items()
        ),
        ("throughput", f"{timing.inputs_per_second:g} inputs a second, {timing.batch} in a call"),
        ("peak memory", f"{memory:.0f} MB, the whole process" if memory else "not measured"),
        (
            "start",
            f"{timing.open_ms:.0f} ms to open, {timing.first_call_ms:.0f} for the first call",
        ),
        ("calls", f"{timing.runs} after {timing.warmup} to warm up"),
        ("threads", str(timing.threads or "the runtime's choice")),
        ("fed", shapes + (f" and {more} more" if more > 0 else "")),
    ]
