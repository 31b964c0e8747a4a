"""Predicting with a bundle, verifying it and scoring it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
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

    def results() -> Iterator[tuple[Path, Result | RequestError]]:
        for path in track(paths, f"{adapter.item_name}s"):
            try:
                result = predictor(path)
            except RequestError as error:  # one bad file must not cost the others
                unreadable.append(RequestError(error.cause, error.fix))  # without its frames
                yield path, error
            else:
                yield path, adapter.present(path, result, complete=shell.as_json)

    with stage("run", slow=True), predictor:
        if shell.as_json:
            shell.json(
                {adapter.item_name: str(path)}
                | (
                    {"error": result.cause}
                    if isinstance(result, RequestError)
                    else result.to_json()
                )
                for path, result in results()
            )
        else:
            for path, result in results():
                lines = ["not read"] if isinstance(result, RequestError) else result.lines()
                shell.print("\n  ".join([str(path), *lines]))
        if unreadable:
            for error in unreadable[:-1]:
                note(error.cause)
            raise unreadable[-1]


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
