"""Importing mmrotate, without the library that only ReDet needs."""

from collections.abc import Callable
from types import ModuleType

from graphport_openmmlab._stack.absent import placeholders


def register(load: Callable[[str], ModuleType]) -> None:
    """``load`` imports a module, or explains why it does not import."""
    with placeholders({"e2cnn": ("nn", "gspaces")}):
        load("mmrotate.datasets")
        load("mmrotate.models")
