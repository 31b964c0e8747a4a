"""The flags of models that take their prompts at run time."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator

from graphport.plugin import Options, option


def _texts(value: object) -> str | Path | tuple[str, ...]:
    if isinstance(value, str):
        return value
    if isinstance(value, os.PathLike):
        return Path(value)
    if isinstance(value, list | tuple) and all(isinstance(text, str) for text in value):
        return tuple(value)
    raise ValueError("give a file, a comma-separated list or a list of strings")


def _as_json(value: str | Path | tuple[str, ...]) -> str | list[str]:
    return list(value) if isinstance(value, tuple) else str(value)


#: The type of an option that names prompts. ``read_texts`` takes its value.
TextsOption = Annotated[Any, PlainValidator(_texts), PlainSerializer(_as_json)]


class PromptOptions(Options):
    commands = ("load", "run", "eval")

    texts: TextsOption | None = option(
        None,
        "What to look for, if the bundle was made with --runtime-texts: a,b,c or a file.",
        metavar="TEXTS",
    )
    text_embeddings: Path | None = option(
        None, "Their features, computed elsewhere: .npy, a row for each text.", metavar="FILE"
    )


class PromptLimitOptions(Options):
    max_texts: int | None = option(
        None,
        "Most texts at run time, for backends that need a bound. Default: any number.",
        metavar="N",
        ge=1,
    )
