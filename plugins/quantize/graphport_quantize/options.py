"""The options for the accuracy budget and for calibration samples."""

from __future__ import annotations

from pathlib import Path

from graphport.plugin import Options, option

__all__ = ["BudgetOptions", "SampleOptions"]


class BudgetOptions(Options):
    """What a lower precision may cost."""

    everyday = ("max_drop",)
    examples = ("out -o small --precision int8 --images photos/",)

    max_drop: float = option(
        1.0, "Most points of the task's metric that may be lost.", metavar="POINTS", ge=0
    )
    min_share: float = option(
        25.0,
        "Least share of the multiply-accumulates at the lower precision.",
        metavar="PERCENT",
        ge=0,
        le=100,
    )


class SampleOptions(Options):
    """Which inputs calibrate a model."""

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
    """How a calibration set is stored."""

    commands = ("dataset",)

    format: str | None = option(
        None, "Layout to write. Leave it out to see the installed ones.", metavar="NAME"
    )
