"""What the tasks' records share. Each task declares its own in its ``__init__.py``."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from graphport.plugin import Conversion, Lever
from graphport_onnx.inputs import InputOptions, SizeOptions
from graphport_vision._options import DrawOptions, FormOptions, LabelledOptions, RunSizeOptions

IMAGE_OPTIONS = (
    SizeOptions,
    FormOptions,
    InputOptions,
    RunSizeOptions,
    DrawOptions,
    LabelledOptions,
)


def when(task: str, *outputs: str) -> Callable[[Conversion], bool]:
    """For a postprocessor that belongs to these forms of a task's outputs."""
    return lambda c: c.model.task == task and c.plan.description["outputs"] in outputs


def for_images(description: Mapping[str, Any]) -> Sequence[Sequence[Lever]]:
    settled = description["embed_preprocess"] or description["preprocess"]["color_order"] == "grey"
    return [] if settled else [[Lever({"embed_preprocess": True})]]
