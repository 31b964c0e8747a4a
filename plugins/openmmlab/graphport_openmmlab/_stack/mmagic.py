"""Importing mmagic."""

from collections.abc import Callable
from types import ModuleType


def register(load: Callable[[str], ModuleType]) -> None:
    """``load`` imports a module, or explains why it does not import."""
    load("mmagic.datasets")
    load("mmagic.models")
