"""Calibration samples, and the formats that hold them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from graphport.plugin._data import Tensors, TensorSpec, ValidationSet
from graphport.plugin._options import Options, option
from graphport.plugin._records import Record

__all__ = ["CalibrationFormat", "ValidationSet"]


class SampleOptions(Options):
    """The core's own options for choosing calibration samples."""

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


@dataclass(frozen=True, kw_only=True)
class CalibrationFormat(Record):
    """A layout of calibration samples on the disk. The specs are the network's inputs."""

    #: Makes the file or folder. The samples are made as they are read: hold one at a time.
    write: Callable[[Path, Sequence[Tensors], Sequence[TensorSpec]], None]
    #: Whether the path holds this layout and nothing else. Only such a path is ever replaced.
    recognises: Callable[[Path], bool]
    #: A reader for each sample, in order. The core checks names, shapes and values.
    read: Callable[[Path, Sequence[TensorSpec]], Sequence[Callable[[], Tensors]]]
