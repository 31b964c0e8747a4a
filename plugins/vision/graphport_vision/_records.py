"""What the tasks' records share. Each task declares its own, in ``records.py``."""

from collections.abc import Callable

from graphport.plugin import Conversion
from graphport_vision import _options as options
from graphport_vision._samples.options import PhotoOptions

IMAGE_OPTIONS = (
    options.SizeOptions,
    options.FormOptions,
    PhotoOptions,
    options.RunSizeOptions,
    options.DrawOptions,
    options.LabelledOptions,
)


def when(task: str, *outputs: str) -> Callable[[Conversion], bool]:
    """For a postprocessor that belongs to these forms of a task's outputs."""
    return lambda c: c.model.task == task and c.plan.description["outputs"] in outputs
