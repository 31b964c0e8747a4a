"""OpenMMLab models for graphport, and the way to teach it another detection head."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from graphport_openmmlab._detectors.registry import HeadParts, register_head

__all__ = ["HeadParts", "register_head"]


def __getattr__(name: str) -> Any:
    """On first use, since every command imports this package."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("graphport_openmmlab._detectors.registry"), name)
