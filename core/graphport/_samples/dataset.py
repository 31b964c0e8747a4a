"""Writing a model's calibration samples to the disk."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphport._assets import assets_on_demand
from graphport._errors import RequestError
from graphport._pipeline.job import settle
from graphport._progress import collect_notes, stage
from graphport._registry import Registry
from graphport._requests import make_request
from graphport._samples.gather import gather, user_inputs
from graphport._scratch.locks import turn
from graphport._scratch.workspace import keep_rights, move_into_place, sweep, workspace
from graphport._strays import is_litter
from graphport.plugin._calibration import CalibrationFormat, DatasetOptions, SampleOptions
from graphport.plugin._data import Capabilities, Conversion, Source
from graphport.plugin._options import Request, user_path
from graphport.plugin._records import Task


@dataclass(frozen=True)
class Dataset:
    """A calibration set that was written."""

    path: Path
    format: str
    count: int
    #: The first sample's shapes, by the network's names for its inputs.
    shapes: dict[str, tuple[int, ...]]

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "path": str(self.path)}

    def __str__(self) -> str:
        inputs = ", ".join(f"{name} {list(shape)}" for name, shape in self.shapes.items())
        samples = "1 sample" if self.count == 1 else f"{self.count} samples"
        return f"Wrote {self.path}: {samples} as {self.format}, the first with {inputs}."


def write_dataset(
    source: str | os.PathLike[str], output: str | os.PathLike[str], **options: Any
) -> Dataset:
    """Store what a model would be fed for each input, or raise and write nothing.

    The keywords are the flags of the ``dataset`` command, such as ``format``, ``images``,
    ``size`` and ``count``.
    """
    with collect_notes(), ExitStack() as cleanup:  # each note is then told once
        return _write(Source.of(source), user_path(output), options, cleanup)


def _write(source: Source, path: Path, options: dict[str, Any], cleanup: ExitStack) -> Dataset:
    with stage("request"):
        registry = Registry()
        request = make_request(registry, "dataset", options)
        layout = _chosen_format(registry, request)
        sweep(path.resolve())
        _refuse_replacing(path, layout)
    given = {name: value for name, value in request.given.items() if name != "format"}
    wanted = Capabilities(dynamic_shapes=not layout.one_shape)
    job = settle(registry, source, Request(given), None, cleanup, capabilities=wanted)
    conversion, target = job.conversion, path.resolve()
    with stage("request"):
        stored = request.read(SampleOptions).calibration
        if stored and (named := {"images", "annotations"} & request.given.keys()):
            raise RequestError(
                f"--calibration and --{max(named)} each give the samples.", "Give one."
            )
        inputs = [stored] if stored else user_inputs(conversion, job.adapter)
        _refuse_overwriting(path, [*conversion.model.files, *inputs])

    with stage("write", layout.name), workspace(target) as scratch:
        finished = scratch / "finished"
        count, shapes = store(registry, conversion, layout, finished, hold_out=False, most=None)
        with turn(target):
            _refuse_replacing(path, layout)  # again: that took a while
            if finished.is_dir():
                move_into_place(finished, target)
            else:
                if target.exists():
                    keep_rights(target, finished)
                finished.replace(target)
    return Dataset(path, layout.name, count, shapes)


def store(
    registry: Registry, conversion: Conversion, layout: CalibrationFormat, path: Path, **choice: Any
) -> tuple[int, dict[str, tuple[int, ...]]]:
    """Write the samples that ``gather`` makes of ``choice``. Gives their number and shapes."""
    model, plan = conversion.model, conversion.plan
    adapter = registry.get(Task, model.task).adapter(plan.description, model.labels, Request())
    adapter.use_assets(assets_on_demand(conversion))
    samples = gather(registry, conversion, adapter, **choice).calibration
    path.parent.mkdir(parents=True, exist_ok=True)
    layout.write(path, samples, plan.inputs)
    return len(samples), {name: array.shape for name, array in samples[0].items()}


def _chosen_format(registry: Registry, request: Request) -> CalibrationFormat:
    formats = registry.all(CalibrationFormat)
    name = request.read(DatasetOptions).format
    if name not in {each.name for each in formats}:
        known = "".join(f"\n  {each.name}: {each.summary}" for each in formats)
        raise RequestError(
            f"No installed plugin has the format {name!r}." if name else "No format was named.",
            f"Give --format with one of:{known}{registry.broken_hint()}",
        )
    return registry.get(CalibrationFormat, str(name))


def _refuse_replacing(path: Path, layout: CalibrationFormat) -> None:
    fix = "Choose another output, or move that away."
    blocker = next(parent for parent in path.absolute().parents if parent.exists())
    if not blocker.is_dir():
        raise RequestError(f"The output lies below the file {blocker}.", fix)
    if not path.exists():
        return
    if path.is_dir() != layout.folder:
        found, made = ("file", "folder") if layout.folder else ("folder", "file")
        raise RequestError(f"The output {path} is a {found}, and {layout.name} is a {made}.", fix)
    empty = all(map(is_litter, path.iterdir())) if layout.folder else not path.stat().st_size
    if not (empty or (layout.replaces or layout.recognises)(path)):
        raise RequestError(
            f"{path} exists, and holds something other than an earlier {layout.name} set.", fix
        )


def _refuse_overwriting(path: Path, inputs: Iterable[Path]) -> None:
    for each in inputs if path.exists() else ():
        if each.resolve().is_relative_to(path.resolve()):
            raise RequestError(
                f"The output {path} would replace the input {each}.", "Choose another output."
            )
