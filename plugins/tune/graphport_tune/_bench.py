"""``bench``: timing each backend of a bundle, or of a source that is converted for the purpose."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from graphport import Bundle, convert
from graphport.plugin import (
    Backend,
    Registry,
    Shell,
    UnavailableError,
    note,
    open_bundle,
    run_isolated,
    scratch_folder,
    stage,
)
from graphport_cache.snapshot import cpu_name
from graphport_tune._requests import unchecked
from graphport_tune._timing import Timing, time_bundle

# They are all held decoded.
_MOST_INPUTS = 50
_SHAPES_SHOWN = 3


def main(
    shell: Shell, registry: Registry, /, source: str, inputs: Sequence[str] = (), **options: Any
) -> None:
    results = _bench(registry, source, list(map(Path, inputs)), options)
    if shell.as_json:
        backends = [
            asdict(each) if isinstance(each, Timing) else {"backend": name, "not_run": each.cause}
            for name, each in results.items()
        ]
        shell.json({"source": source, "cpu": cpu_name(), "backends": backends})
        return
    shell.print(f"CPU: {cpu_name()}")
    for name, each in results.items():
        shell.table(
            name, _timing_rows(each) if isinstance(each, Timing) else [("not run", each.cause)]
        )


def _bench(
    registry: Registry, source: str, inputs: Sequence[Path], options: Mapping[str, Any]
) -> dict[str, Timing | UnavailableError]:
    """By backend. One that cannot run here has the reason, unless none can."""
    with stage("request"):
        registry.request("bench", options)
    with scratch_folder() as scratch:
        bundle = _bundle_of(registry, source, scratch, options)
        with stage("open"):
            bundle.require_whole()
            opened = open_bundle(registry, bundle, "bench", options, every_backend=True)
            files = opened.adapter.find(inputs) if inputs else ()
        if len(files) > _MOST_INPUTS:
            note(f"The first {_MOST_INPUTS} of the {len(files)} inputs are timed.")
        results: dict[str, Timing | UnavailableError] = {}
        for backend, request in ((target.backend, target.request) for target in opened.targets):
            if backend.availability(request).emulated:
                cause = f"{backend.name} is emulated here, so it cannot be timed."
                results[backend.name] = UnavailableError(cause, "Run this on the device.")
                continue
            classes = registry.options("bench", [opened.task, backend])
            own = {k: v for k, v in options.items() if any(k in c.model_fields for c in classes)}
            own["backend"] = backend.name
            with stage("bench", backend.name):
                try:
                    call = partial(time_bundle, bundle.path, files[:_MOST_INPUTS], own)
                    results[backend.name], notes = run_isolated(call)
                except UnavailableError as error:
                    results[backend.name], notes = error, []
            for text in notes:
                note(text)
    errors = [each for each in results.values() if isinstance(each, UnavailableError)]
    if len(errors) == len(results):
        raise errors[0]
    return results


def _bundle_of(
    registry: Registry, source: str, scratch: Path, options: Mapping[str, Any]
) -> Bundle:
    if Bundle.is_at(Path(source)):
        return Bundle(source)
    note(f"{source} is not a bundle, so an unverified FP32 conversion of it is timed.")
    classes = [each for backend in registry.all(Backend) for each in backend.options]
    shared = {name for each in classes if "convert" in each.commands for name in each.model_fields}
    given = {k: v for k, v in options.items() if k in {"backend", "batch", "size", *shared}}
    return convert(
        source, scratch / "bundle", accept_assumptions=True, **unchecked(registry), **given
    )


def _timing_rows(timing: Timing) -> list[tuple[str, str]]:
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
