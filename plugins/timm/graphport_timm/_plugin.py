"""Declares the timm loader."""

from collections.abc import Iterator

from graphport.plugin import Claim, Library, Loader, Source, deferred, hookimpl
from graphport_timm._source import is_model_folder, is_model_name

GRAPHPORT_API = 1


def _claim(source: Source) -> Claim:
    known = is_model_folder(source.path) if source.path else is_model_name(source.text)
    return Claim.SPECIFIC if known else Claim.NONE


@hookimpl
def graphport_loaders() -> Iterator[Loader]:
    yield Loader(
        name="timm",
        summary="timm classifiers: timm/NAME or hf-hub:OWNER/NAME on the hub, "
        "or a folder with config.json",
        claim=_claim,
        load=deferred("graphport_timm._loader:load"),
        context=deferred("graphport_torch:preserved_state"),
    )


@hookimpl
def graphport_libraries() -> Iterator[Library]:
    yield Library(name="timm", summary="it builds the classifiers", distributions=("timm",))
