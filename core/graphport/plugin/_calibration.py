"""Calibration samples, and the formats that hold them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from graphport.plugin._data import Conversion, Tensors, TensorSpec
from graphport.plugin._options import ConvertOptions, Options, option
from graphport.plugin._records import Record


class SampleOptions(Options):
    """The core's own options for choosing calibration samples."""

    commands = ("convert", "dataset")

    count: int | None = option(
        None,
        "Number of inputs to calibrate with. Default: a third, up to 100; up to 1000 for a "
        "compiler that quantizes; all for `dataset`.",
        metavar="N",
        ge=1,
    )
    seed: int = option(0, "Seed for the choice of those inputs.", metavar="N", ge=0)
    calibration: Path | None = option(
        None, "Stored samples to calibrate with, as `dataset` writes them.", metavar="PATH"
    )


class DatasetOptions(Options):
    """The core's own options for storing them."""

    commands = ("dataset",)

    format: str | None = option(
        None, "Layout to write. Leave it out to see the installed ones.", metavar="NAME"
    )
    loader: str | None = option(
        None, "Loader to use instead of the recognised one.", metavar="NAME"
    )


@dataclass(frozen=True, kw_only=True)
class CalibrationFormat(Record):
    """A layout of calibration samples on the disk. The specs are the network's inputs."""

    #: Makes the file or folder. The samples are made as they are read: hold one at a time.
    write: Callable[[Path, Sequence[Tensors], Sequence[TensorSpec]], None]
    #: Whether the path holds this layout.
    recognises: Callable[[Path], bool]
    #: A reader for each sample, in order. The core checks names, shapes and values.
    read: Callable[[Path, Sequence[TensorSpec]], Sequence[Callable[[], Tensors]]]
    #: Whether a new set may take the path's place, where ``recognises`` is not strict enough.
    replaces: Callable[[Path], bool] | None = None
    folder: bool = False
    #: Its reader takes one shape, so a model whose size would vary gets a fixed one.
    one_shape: bool = False


def store_samples(conversion: Conversion, format: str, path: Path) -> None:
    """Write the samples that a conversion calibrates with, as a script's further file."""
    from graphport._registry import Registry  # which imports this package
    from graphport._samples.dataset import store

    registry = Registry()
    layout = registry.get(CalibrationFormat, format)
    measures = conversion.request.read(ConvertOptions).verify
    hold_out = measures and not conversion.capabilities.quantizes
    store(registry, conversion, layout, path, hold_out=hold_out)
