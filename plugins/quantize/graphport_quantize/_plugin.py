"""Declares the precision search and the ``dataset`` command."""

from __future__ import annotations

from collections.abc import Iterator

from graphport.plugin import Argument, Command, PrecisionSearch, deferred, hookimpl
from graphport_quantize.options import BudgetOptions, DatasetOptions, SampleOptions

GRAPHPORT_API = 1


@hookimpl
def graphport_precision_searches() -> Iterator[PrecisionSearch]:
    yield PrecisionSearch(
        name="budget",
        summary="keeps layers in FP32 until the loss of accuracy is within its limit",
        options=(BudgetOptions, SampleOptions),
        start=deferred("graphport_quantize._start:start"),
        verify=deferred("graphport_quantize._comparator:verify_stored"),
    )


@hookimpl
def graphport_commands() -> Iterator[Command]:
    yield Command(
        name="dataset",
        summary="Write a calibration set: your images, prepared as the model would be fed them.",
        options=(SampleOptions, DatasetOptions),
        inherits="source",
        arguments=(
            Argument(
                "source", "A checkpoint, an ONNX file, a bundle, or a name that a loader knows."
            ),
            Argument("output", "What to write.", ("--output", "-o"), "PATH"),
        ),
        main=deferred("graphport_quantize._dataset:main"),
        function="graphport_quantize._dataset:write_dataset",
    )
