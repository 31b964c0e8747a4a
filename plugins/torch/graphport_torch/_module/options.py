"""The keywords that describe a module."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import PlainSerializer

from graphport.plugin import Options, option
from graphport_vision import TaskOptions

# The values are the user's data, and stay out of the manifest.
_Unrecorded = Annotated[Any, PlainSerializer(lambda value: None if value is None else "given")]


class ModuleOptions(Options):
    python_only = True

    example_inputs: _Unrecorded = option(
        None,
        "What the module is called with: a tensor, a tuple of arguments or a dict of keywords.",
    )
    input_names: tuple[str, ...] = option((), "A name for each input tensor.")
    output_names: tuple[str, ...] = option((), "A name for each output tensor.")
    dynamic_axes: dict[str, dict[int, str]] | None = option(
        None, "Further axes that vary, as in {'tokens': {1: 'length'}}."
    )


class AllOptions(TaskOptions, ModuleOptions):
    """All that the loader reads."""
