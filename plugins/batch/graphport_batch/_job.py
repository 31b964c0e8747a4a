"""One job of a recipe: running it, and knowing later that it is done."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from graphport import Bundle, convert
from graphport.pipeline import choose_loader
from graphport.plugin import (
    GraphportError,
    Registry,
    Request,
    RequestError,
    Source,
    explain,
    is_litter,
    run_isolated,
    sha256,
    stage,
    user_path,
    watch_inputs,
)
from graphport_cache.snapshot import Snapshot, installation


@dataclass(frozen=True)
class Outcome:
    status: Literal["verified", "not verified", "failed", "to do"]
    #: An earlier run has done it.
    skipped: bool = False
    seconds: float = 0
    error: GraphportError | None = None
    #: What was assumed, and why it is not verified.
    detail: str = ""

    @classmethod
    def of(cls, bundle: Bundle, **fields: Any) -> Outcome:
        reasons = [check.detail for check in bundle.manifest.checks if check.status != "passed"]
        assumed = [bundle.verdict] * bool(bundle.manifest.assumptions)
        status: Literal["verified", "not verified"] = (
            "verified" if bundle.verified else "not verified"
        )
        return cls(status, detail=". ".join([*assumed, *reasons[:1]]), **fields)


@dataclass(frozen=True, eq=False)
class RecipeJob:
    #: The recipe's, from which all paths count.
    folder: Path
    source: str
    #: The output, as the recipe has it.
    name: str
    options: Mapping[str, Any]
    needs_gpu: bool
    #: Of its table in the recipe.
    number: int

    @property
    def output(self) -> Path:
        return (self.folder / user_path(self.name)).resolve()

    def __call__(self) -> Outcome:
        start = time.monotonic()
        try:
            run_isolated(self._convert)
            return Outcome.of(Bundle(self.output), seconds=time.monotonic() - start)
        except Exception as error:
            return Outcome("failed", seconds=time.monotonic() - start, error=explain(error))

    def earlier_outcome(self) -> Outcome | None:
        """If this very job wrote the bundle, and it, its inputs and the code are unchanged."""
        with suppress(GraphportError, OSError, ValueError, LookupError, TypeError, AttributeError):
            receipt = json.loads(self._receipt.read_text(encoding="utf-8"))
            if receipt["job"] == self._identity() and Snapshot().holds(receipt):
                (bundle := Bundle(self.output)).require_whole()
                return Outcome.of(bundle, skipped=True)
        return None

    def problem(self, registry: Registry) -> GraphportError | None:
        """What would stop it at once: a source that no loader knows, or a missing input."""
        request, source = Request(self.options), Source.of(self.source)
        if (path := self.folder / source.text).exists():
            source = Source(str(path))
        given = (request.read(each) for each in registry.options("convert") if each.names_inputs)
        try:
            with stage("load"):
                choose_loader(registry, source, self.options.get("loader"), request)
                for name, path in (found for options in given for found in options.paths()):
                    if not (self.folder / path).exists():
                        raise RequestError(f"There is no file or folder {path}.", f"Check {name}.")
        except GraphportError as error:
            return error
        return None

    @property
    def _receipt(self) -> Path:
        """Beside the bundle, since it names this machine's paths."""
        return self.output.with_name(f".{self.output.name}.job.json")

    def _identity(self) -> str:
        written = sha256(Bundle(self.output).manifest_file)
        return json.dumps([installation(), self.source, self.options, written], sort_keys=True)

    def _is_own(self, path: Path) -> bool:
        return path.resolve().is_relative_to(self.output) or any(map(is_litter, path.parents))

    def _convert(self) -> None:
        if not self.folder.is_dir():
            raise RequestError(
                f"The machine that got this job has no folder {self.folder}.",
                "Put the recipe and its files where every worker sees them, at the same paths.",
            )
        os.chdir(self.folder)
        snapshot = Snapshot()
        with watch_inputs(snapshot.add):
            convert(self.source, self.name, **self.options)
        with suppress(OSError):  # the job would only be done again
            receipt = {"job": self._identity(), **snapshot.record(self._is_own)}
            self._receipt.write_text(json.dumps(receipt), encoding="utf-8")
