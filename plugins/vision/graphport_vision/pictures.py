"""One image's way through a model, for commands that draw it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image

from graphport.plugin import Conversion, Model, Request, Result, Task, find_record
from graphport_vision._detection.description import DetectorTrace
from graphport_vision._image_task import _SHOWN_FROM, ImageAdapter
from graphport_vision._images import read_image, read_picture
from graphport_vision._names import SCORES
from graphport_vision._segmentation.description import SegmenterTrace
from graphport_vision._segmentation.result import Segmentation

__all__ = ["draw_result", "input_size", "source_result"]


def input_size(model: Model, image: Path) -> tuple[int, int]:
    """The height and width that the model's own pre-processing gives the image."""
    adapter = _adapter(model, model.description)
    return adapter.canvas(adapter.prepare(image)).size


def source_result(conversion: Conversion, image: Path) -> Result:
    """What the source model itself, not its graph, makes of the image."""
    adapter = _adapter(conversion.model, conversion.plan.description)
    pixels = read_image(image)
    sample = adapter.prepare(pixels)
    trace = conversion.model.reference(pixels, adapter.canvas(sample))
    if isinstance(trace, DetectorTrace):
        return replace(trace.select(adapter.model.selection), class_names=adapter.labels)
    if isinstance(trace, SegmenterTrace):
        return Segmentation(trace.mask, adapter.labels)
    return adapter.interpret({SCORES: trace.scores}, sample)


def draw_result(conversion: Conversion, image: Path, result: Any) -> Image.Image:
    """The image with the result on it, as ``run --draw`` has it."""
    picture = read_picture(image)
    shown = result if isinstance(result, Segmentation) else result.above(_SHOWN_FROM)
    _adapter(conversion.model, conversion.plan.description).draw(picture, shown)
    return picture


def _adapter(model: Model, description: Mapping[str, Any]) -> ImageAdapter[Any]:
    adapter = find_record(Task, model.task).adapter(description, model.labels, Request())
    assert isinstance(adapter, ImageAdapter)
    return adapter
