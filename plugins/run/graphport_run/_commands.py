"""Predicting with a bundle, verifying it and scoring it."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from operator import length_hint
from pathlib import Path
from typing import Any

from graphport import Predictor
from graphport.plugin import (
    Registry,
    RequestError,
    Result,
    Shell,
    UnavailableError,
    Verdict,
    note,
    open_bundle,
    stage,
    track,
)
from graphport_run._gate import read_limits, require_limits


def run(
    shell: Shell, registry: Registry, /, bundle: str, inputs: Sequence[str], **options: Any
) -> None:
    with stage("open"):
        opened = open_bundle(registry, bundle, "run", options)
        adapter = opened.adapter
        paths = adapter.find([Path(name) for name in inputs])
        predictor = Predictor(opened)
    unreadable: list[RequestError] = []

    def results_of(path: Path) -> Iterator[tuple[int | None, Result]]:
        if (frames := adapter.frames(path)) is None:
            yield None, adapter.present(path, predictor(path), complete=shell.as_json)
            return
        # A video's header may be wrong about its length.
        progress = track(range(length_hint(frames)), "frames")
        results = adapter.present_frames(path, predictor.stream(frames), complete=shell.as_json)
        for entry in enumerate(results):
            next(progress, None)
            yield entry

    def entries() -> Generator[tuple[Path, int | None, Result | RequestError], None, None]:
        for path in track(paths, f"{adapter.item_name}s"):
            try:
                yield from ((path, frame, result) for frame, result in results_of(path))
            except RequestError as error:  # one bad file must not cost the others
                unreadable.append(RequestError(error.cause, error.fix))  # without its traceback
                yield path, None, error

    with stage("run", slow=True), predictor, closing(entries()) as found:
        if shell.as_json:
            shell.json(_as_json(adapter.item_name, *entry) for entry in found)
        else:
            for entry in found:
                shell.print(_as_text(*entry))
        if unreadable:
            for error in unreadable[:-1]:
                note(error.cause)
            raise unreadable[-1]


def _as_json(
    key: str, path: Path, frame: int | None, result: Result | RequestError
) -> dict[str, Any]:
    if isinstance(result, RequestError):
        return {key: str(path), "error": result.cause}
    return {key: str(path), **({} if frame is None else {"frame": frame}), **result.to_json()}


def _as_text(path: Path, frame: int | None, result: Result | RequestError) -> str:
    lines = ["not read"] if isinstance(result, RequestError) else result.lines()
    return "\n  ".join([str(path) if frame is None else f"{path}, frame {frame}", *lines])


def verify(shell: Shell, registry: Registry, /, bundle: str, **options: Any) -> None:
    from graphport_run.verification import verify_bundle  # `run` needs none of its imports

    with stage("verify"):
        opened = open_bundle(registry, bundle, "verify", options, every_backend=True)
        verdict = Verdict(verify_bundle(opened).checks, opened.bundle.manifest.assumptions)
        if shell.as_json:
            outcome = {"verified": verdict.status == "passed", "verdict": str(verdict)}
            lists = {"checks": verdict.checks, "assumptions": verdict.assumptions}
            dumps = {key: [*map(dict, items)] for key, items in lists.items()}
            shell.json({"bundle": bundle, **outcome, **dumps})
        else:
            shell.table(str(verdict), verdict.rows())
        verdict.require_no_fault(
            "Do not use this bundle here. Copy it again, or convert the source again."
        )
        if left := [check for check in verdict.checks if check.status == "not run"]:
            names = (f"{c.name} on {c.backend}" if c.backend else c.name for c in left)
            raise UnavailableError(
                f"No check failed, but these were not run: {', '.join(dict.fromkeys(names))}.",
                "The list of checks gives each reason. Run this where that is available.",
            )


def evaluate(shell: Shell, registry: Registry, /, bundle: str, **options: Any) -> None:
    with stage("eval", slow=True):
        opened = open_bundle(registry, bundle, "eval", options)
        limits = read_limits(registry.request("eval", options))
        with Predictor(opened) as predictor:
            metrics = opened.adapter.evaluate(predictor)
    if shell.as_json:
        shell.json(metrics)
    else:
        width = max(map(len, metrics))
        for name, value in metrics.items():
            shell.print(f"{name:<{width}}  {value if isinstance(value, int) else f'{value:.2f}'}")
    with stage("eval"):
        require_limits(limits, metrics)
