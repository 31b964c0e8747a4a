"""What the tasks' records share. Each task declares its own, in ``records.py``."""

from collections.abc import Callable

from graphport.plugin import Conversion
from graphport_onnx.inputs import InputOptions, SizeOptions
from graphport_vision import _options as options

IMAGE_OPTIONS = (
    SizeOptions,
    options.FormOptions,
    InputOptions,
    options.RunSizeOptions,
    options.DrawOptions,
    options.LabelledOptions,
)


def when(task: str, *outputs: str) -> Callable[[Conversion], bool]:
    """For a postprocessor that belongs to these forms of a task's outputs."""
    return lambda c: c.model.task == task and c.plan.description["outputs"] in outputs
