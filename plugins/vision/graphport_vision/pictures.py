"""One image's way through a model, for commands that draw it."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image

from graphport.plugin import Conversion, Interface, Model, Request, Result, Task, find_record
from graphport_vision._adapter import ImageAdapter
from graphport_vision._images import read_picture

__all__ = ["adapter_of", "draw_result", "input_size", "source_result"]


def input_size(model: Model, image: Path) -> tuple[int, int]:
    """The height and width that the model's own pre-processing gives the image.

    Args:
        model: As its loader gave it.
        image: The image's file.
    """
    adapter = _adapter(model, model.description)
    return adapter.canvas(adapter.prepare(image)).size


def adapter_of(interface: Interface) -> ImageAdapter[Any]:
    """The adapter for a converted model.

    Args:
        interface: What its graph or its manifest says of it.
    """
    return _adapter(interface, interface.description)


def source_result(conversion: Conversion, image: Path) -> Result:
    """What the source model itself, not its graph, makes of the image.

    Args:
        conversion: The one whose model and plan apply.
        image: The image's file.
    """
    adapter = _adapter(conversion.model, conversion.plan.description)
    pixels = adapter.read(image)
    return adapter.source_result(conversion.model.reference, pixels, adapter.prepare(pixels))


def draw_result(conversion: Conversion, image: Path, result: Any) -> Image.Image:
    """The image with the result on it, as ``run --draw`` has it.

    Args:
        conversion: The one whose model and plan apply.
        image: The image's file.
        result: A predictor's, or what ``source_result`` gave.
    """
    adapter = _adapter(conversion.model, conversion.plan.description)
    picture = read_picture(image, adapter.model.preprocess.exif_orientation)
    adapter.draw(picture, adapter.shown(result))
    return picture


def _adapter(model: Model | Interface, description: Mapping[str, Any]) -> ImageAdapter[Any]:
    adapter = find_record(Task, model.task).adapter(description, model.labels, Request())
    assert isinstance(adapter, ImageAdapter)
    return adapter
