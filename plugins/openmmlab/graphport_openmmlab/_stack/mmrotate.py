"""Importing mmrotate, without the library that only ReDet needs."""

import collections
from collections.abc import Callable, Sequence
from types import ModuleType

from graphport_openmmlab._stack.absent import placeholders, with_old_name


def register(load: Callable[[str], ModuleType]) -> None:
    """``load`` imports a module, or explains why it does not import."""
    unused = placeholders({"e2cnn": ("nn", "gspaces")})
    with unused, with_old_name(collections, "Sequence", Sequence):
        load("mmrotate.datasets")
        load("mmrotate.models")
