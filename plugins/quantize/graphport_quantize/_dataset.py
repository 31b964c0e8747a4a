"""The ``dataset`` command: writing a model's calibration samples to the disk."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphport.pipeline import resolve
from graphport.plugin import (
    CalibrationFormat,
    Capabilities,
    ConversionJob,
    Registry,
    Request,
    RequestError,
    Shell,
    Source,
    collect_notes,
    is_litter,
    load_plugins,
    move_into_place,
    stage,
    user_path,
    workspace,
)
from graphport_quantize.options import DatasetOptions, SampleOptions
from graphport_quantize.samples import gather, user_inputs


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


def main(shell: Shell, registry: Registry, /, source: str, **options: Any) -> None:
    written = write_dataset(source, **options)
    if shell.as_json:
        shell.json(written.to_json())
    else:
        shell.print(str(written))


def write_dataset(
    source: str | os.PathLike[str], output: str | os.PathLike[str], **options: Any
) -> Dataset:
    """Store what a model would be fed for each input, or raise and write nothing.

    Args:
        source: What ``graphport.convert`` would take.
        output: The file or folder to write.
        options: The flags of the ``dataset`` command, such as ``format``, ``images`` and ``count``.
    """
    with stage("request"):
        registry, path = load_plugins(), user_path(output)
        request = registry.request("dataset", options)
        layout = _chosen_format(registry, request)
        _refuse_replacing(path, layout)
    given = Request({name: value for name, value in request.given.items() if name != "format"})
    wanted = Capabilities(dynamic_shapes=not layout.one_shape)
    with (
        stage("write", layout.name),
        collect_notes(),  # each is then told once
        workspace(path.resolve()) as folder,
        resolve(registry, Source.of(source), given, folder, capabilities=wanted) as job,
    ):
        with stage("request"):
            _refuse_overwriting(path, [*job.conversion.model.files, *_inputs(job)])
        samples = gather(
            registry, job.conversion, job.adapter, hold_out=False, most=None
        ).calibration
        layout.write(folder / "finished", samples, job.conversion.plan.inputs)
        shapes = {name: array.shape for name, array in samples[0].items()}
        _refuse_replacing(path, layout)  # again: that took a while
        move_into_place(folder / "finished", path.resolve())
    return Dataset(path, layout.name, len(samples), shapes)


def _inputs(job: ConversionJob) -> Sequence[Path]:
    request = job.conversion.request
    if not (stored := request.read(SampleOptions).calibration):
        return user_inputs(job.conversion, job.adapter)
    if named := {"images", "annotations"} & request.given.keys():
        raise RequestError(f"--calibration and --{max(named)} each give the samples.", "Give one.")
    return [stored]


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
