"""The flags that this plugin owns."""

from __future__ import annotations

from pathlib import Path

from graphport.plugin import Options, option
from graphport_vision import TextsOption


class YoloWorldOptions(Options):
    texts: TextsOption | None = option(
        None,
        "What to look for: a,b,c, or a text or JSON file. Default: its own classes, or COCO's.",
        metavar="TEXTS",
    )
    text_embeddings: Path | None = option(
        None, "Features computed elsewhere: .npy, a row for each text.", metavar="FILE"
    )
    add_padding: bool = option(
        False, "Add the blank prompt that YOLO-World is trained with. It is never a detection."
    )
    runtime_texts: bool = option(
        False, "Take the texts at run time, and put the text encoder into the bundle."
    )
    class_names: TextsOption | None = option(
        None,
        "Names of the prompts that a model has in its weights, in the same form as --texts.",
        metavar="TEXTS",
    )
    efficient_neck_silu: bool | None = option(
        None, "Whether an efficient neck has a SiLU, as those from before 9 May 2024 do."
    )
