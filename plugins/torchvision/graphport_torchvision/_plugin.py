"""Declares the torchvision loader."""

from collections.abc import Iterator

from graphport.plugin import Claim, Library, Loader, Source, deferred, hookimpl
from graphport_torchvision._options import WeightsOptions
from graphport_vision import TaskOptions

GRAPHPORT_API = 1


def _claim(source: Source) -> Claim:
    named = source.text.startswith("torchvision/") and not source.path
    return Claim.SPECIFIC if named else Claim.NONE


@hookimpl
def graphport_loaders() -> Iterator[Loader]:
    yield Loader(
        name="torchvision",
        summary="torchvision's classifiers, detectors and segmenters: torchvision/NAME",
        options=(WeightsOptions, TaskOptions),
        claim=_claim,
        load=deferred("graphport_torchvision._loader:load"),
        context=deferred("graphport_torch:preserved_state"),
    )


@hookimpl
def graphport_libraries() -> Iterator[Library]:
    yield Library(
        name="torchvision", summary="it builds its own models", distributions=("torchvision",)
    )
