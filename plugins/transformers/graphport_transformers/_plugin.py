"""Declares the transformers loader."""

import re
from collections.abc import Iterator
from pathlib import Path

from graphport.plugin import Claim, Library, Loader, Source, deferred, hookimpl, read_json
from graphport_vision import RuntimeTextOptions, TextOptions

GRAPHPORT_API = 1
_ON_THE_HUB = re.compile(r"(\w[\w.-]*)/(\w[\w.-]*)(@[\w./-]+)?")
_FILE_NAME = re.compile(r".*\.[a-z]{2,11}")


def _claim(source: Source) -> Claim:
    if path := source.path:
        config = read_json(path / "config.json") if (path / "config.json").is_file() else None
        # timm's own folders have "architecture".
        known = isinstance(config, dict) and "model_type" in config and "architecture" not in config
        return Claim.SPECIFIC if known else Claim.NONE
    name = _ON_THE_HUB.fullmatch(source.text) if source.value is None else None
    # A mistyped path must not be sought online.
    is_name = name and not (Path(name[1]).exists() or _FILE_NAME.fullmatch(name[2]))
    return Claim.GENERIC if name and is_name and name[1] != "torchvision" else Claim.NONE


@hookimpl
def graphport_loaders() -> Iterator[Loader]:
    yield Loader(
        name="transformers",
        summary="vision models of transformers: OWNER/NAME on the Hugging Face hub, or a folder",
        options=(TextOptions, RuntimeTextOptions),
        claim=_claim,
        load=deferred("graphport_transformers._loader:load"),
        context=deferred("graphport_transformers._library:offline"),
    )


@hookimpl
def graphport_libraries() -> Iterator[Library]:
    yield Library(
        name="transformers",
        summary="it builds the networks, and is the reference",
        distributions=("transformers",),
    )
