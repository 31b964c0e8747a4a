"""Drafts: candidates that are built only to be timed. They are no bundles, and are not checked."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from graphport.pipeline import compile_graph, export, postprocess, resolve, rewritten
from graphport.plugin import (
    Adapter,
    Build,
    GraphportError,
    Session,
    Source,
    Tensors,
    UnavailableError,
    explain,
    in_parallel,
    load_plugins,
    scratch_folder,
    stage,
)
from graphport_tune._timing import Side, race

# Ranges change a draft's results, and hardly its speed.
_SAMPLES = 2


@dataclass(frozen=True)
class Draft:
    source: str
    #: Those of a conversion.
    options: Mapping[str, Any]


def time_drafts(
    drafts: Sequence[Draft], files: Sequence[Path], threads: int | None
) -> list[float | GraphportError]:
    """Each one's milliseconds for a call, from one race, or why it cannot take part."""
    outcomes: dict[int, Any] = {}
    with ExitStack() as stack:

        def built() -> Iterator[tuple[int, Build, Adapter]]:
            for number, draft in enumerate(drafts):
                try:
                    yield number, *_build(draft, files, stack.enter_context(scratch_folder()))
                except Exception as error:
                    outcomes[number] = explain(error)

        def start(each: tuple[int, Build, Adapter]) -> None:
            number, build, adapter = each
            (target,) = build.targets
            request = replace(target.request, given={**target.request.given, "threads": threads})
            try:
                runner = stack.enter_context(closing(replace(target, request=request).open()))
                session = Session(runner, build.interface, None)
                adapter.use_model(session.run_all)
                outcomes[number] = Side(adapter, session, build.interface.batch, files)
            except Exception as error:
                outcomes[number] = explain(error)

        list(in_parallel(start, built()))  # runtimes compile while the next draft is built
        sides = {n: each for n, each in sorted(outcomes.items()) if isinstance(each, Side)}
        outcomes |= zip(sides, race(list(sides.values())), strict=True)
    return [outcomes[number] for number in range(len(drafts))]


def _build(draft: Draft, files: Sequence[Path], folder: Path) -> tuple[Build, Adapter]:
    registry = load_plugins()
    request = registry.request("convert", draft.options)
    with resolve(registry, Source.of(draft.source), request, folder) as job:
        adapter, network = job.adapter, export(job)
        feeds = [adapter.network_feed(adapter.prepare(file)) for file in files[:_SAMPLES]]
        if reducer := job.reducer:
            with stage("reduce", reducer.name):
                rows = batch.low if (batch := job.conversion.plan.batch) else 1
                batches = [_repeated(feed, rows) for feed in feeds]
                reduction = reducer.calibrate(network.proto, network.conversion, batches)
                reduced = reduction.build(reduction.methods[0], ())
                network = rewritten(network, "reduce", reducer.name, reduced)
        compiler_quantizes = not reducer and job.options.precision == "int8"
        build = compile_graph(job, postprocess(job, network), feeds if compiler_quantizes else ())
    for reason in build.not_run.values():
        raise UnavailableError(reason)
    return build, adapter


def _repeated(feed: Tensors, rows: int) -> Tensors:
    return feed if rows == 1 else {name: array.repeat(rows, 0) for name, array in feed.items()}
