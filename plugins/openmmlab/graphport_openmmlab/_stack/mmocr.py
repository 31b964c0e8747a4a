"""Importing mmocr, which is installed without its requirements: one no longer imports."""

from collections.abc import Callable
from types import ModuleType

from graphport_openmmlab._stack.absent import placeholders

#: For training, data sets, metrics and TextSnake.
_UNUSED = {
    "imgaug": ("augmenters", "augmenters.meta"),
    "lmdb": (),
    "rapidfuzz": ("distance",),
    "skimage": ("morphology",),
}


def register(load: Callable[[str], ModuleType]) -> None:
    """``load`` imports a module, or explains why it does not import."""
    with placeholders(_UNUSED):
        load("mmocr.datasets")
        load("mmocr.models")
