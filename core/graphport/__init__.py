"""graphport: a model checked against the original, or a clear failure."""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from graphport._support.messages import (
    GraphportError,
    RequestError,
    UnavailableError,
    VerificationError,
)
from graphport._version import __version__ as __version__

if TYPE_CHECKING:
    from graphport._bundle.bundle import Bundle
    from graphport._pipeline.convert import convert
    from graphport._predictor import Predictor, load

    tune: Callable[..., Bundle]
    write_dataset: Callable[..., Any]

__all__ = [
    "Bundle",
    "GraphportError",
    "Predictor",
    "RequestError",
    "UnavailableError",
    "VerificationError",
    "convert",
    "load",
    "tune",
    "write_dataset",
]

# Imported on first use: the command line's supervisor needs none of this.
_MODULES = {
    "Bundle": "graphport._bundle.bundle",
    "Predictor": "graphport._predictor",
    "convert": "graphport._pipeline.convert",
    "load": "graphport._predictor",
}
# These are the functions of plugins' commands.
_COMMANDS = {"tune": "tune", "write_dataset": "dataset"}


def __getattr__(name: str) -> Any:
    if name in _COMMANDS:
        plugin = resolve_name("graphport.plugin")
        return resolve_name(plugin.find_record(plugin.Command, _COMMANDS[name]).function)
    if name not in _MODULES:
        raise AttributeError(f"module 'graphport' has no attribute {name!r}")
    return getattr(resolve_name(_MODULES[name]), name)
