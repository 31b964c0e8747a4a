"""The flags that this plugin owns."""

from __future__ import annotations

from graphport.plugin import Options, option
from graphport_vision import RuntimeTextOptions, TextOptions, TextsOption


class YoloWorldOptions(Options):
    add_padding: bool = option(
        False, "Add the blank prompt that YOLO-World is trained with. It is never a detection."
    )
    class_names: TextsOption | None = option(
        None,
        "Names of the prompts that a model has in its weights, in the same form as --texts.",
        metavar="TEXTS",
    )
    efficient_neck_silu: bool | None = option(
        None, "Whether an efficient neck has a SiLU, as those from before 9 May 2024 do."
    )


class AllOptions(TextOptions, RuntimeTextOptions, YoloWorldOptions):
    """All that the loader reads."""
