"""Declares the Ultralytics loader."""

import re
from collections.abc import Iterator

from graphport.plugin import Claim, Library, Loader, Source, deferred, hookimpl
from graphport_torch import is_checkpoint
from graphport_ultralytics._options import UltralyticsOptions
from graphport_vision import TextOptions

GRAPHPORT_API = 1
# The pickle comes first in the file, and names the model's class near its own start.
_HEAD = 2**20
_MODEL = re.compile(rb"(ultralytics\.nn\.tasks|models\.yolo)[\s\S]{1,4}\w*Model")


def _claim(source: Source) -> Claim:
    if not (source.path and is_checkpoint(source.path)):
        return Claim.NONE
    with source.path.open("rb") as file:
        return Claim.SPECIFIC if _MODEL.search(file.read(_HEAD)) else Claim.NONE


@hookimpl
def graphport_loaders() -> Iterator[Loader]:
    yield Loader(
        name="ultralytics",
        summary="Ultralytics checkpoints: YOLOv5 to YOLO26, RT-DETR, YOLO-World and YOLOE",
        options=(TextOptions, UltralyticsOptions),
        claim=_claim,
        load=deferred("graphport_ultralytics._loader:load"),
        context=deferred("graphport_ultralytics._library:isolated"),
    )


@hookimpl
def graphport_libraries() -> Iterator[Library]:
    yield Library(
        name="ultralytics",
        summary="it runs the networks, and is the reference",
        distributions=("ultralytics-opencv-headless", "ultralytics"),
        load=deferred("graphport_ultralytics._library:check"),
    )
