"""Importing mmagic's upscalers, without the dozen libraries that its other models need."""

import ast
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from graphport_openmmlab._stack.absent import with_old_name

# The __init__ of each imports all that lies below it. Parents come first.
_GATHERING = (
    "utils",
    "datasets",
    "datasets.transforms",
    "models",
    "models.archs",
    "models.base_models",
    "models.editors",
    "models.losses",
)
_NEEDED = (
    "datasets.transforms.formatting",
    "datasets.transforms.loading",
    "models.data_preprocessors",
    "models.losses.pixelwise_loss",
    *(f"models.editors.{name}" for name in ("edsr", "esrgan", "rdn", "real_esrgan", "srcnn")),
)


def register(load: Callable[[str], ModuleType]) -> None:
    """``load`` imports a module, or explains why it does not import."""
    load("mmagic")
    for package in _GATHERING:
        if f"mmagic.{package}" not in sys.modules:
            _import_lazily(f"mmagic.{package}")
    with with_old_name(np, "bool8", np.bool_):
        load("mmagic.utils.trans_utils")
    for module in _NEEDED:
        load(f"mmagic.{module}")


def _import_lazily(name: str) -> None:
    """In place of running the package's __init__, import each of its names when it is asked for."""
    spec = find_spec(name)
    if spec is None or spec.origin is None:
        return  # another release's layout: importing what is needed will tell
    homes = {
        alias.name: f"{name}.{node.module}"
        for node in ast.parse(Path(spec.origin).read_bytes()).body
        if isinstance(node, ast.ImportFrom) and node.level == 1
        for alias in node.names
    }

    def fetch(attribute: str) -> Any:
        if attribute not in homes:
            raise AttributeError(f"module {name!r} has no attribute {attribute!r}")
        return getattr(import_module(homes[attribute]), attribute)

    package = sys.modules[name] = module_from_spec(spec)
    vars(package)["__getattr__"] = fetch
    parent, _, own = name.rpartition(".")
    setattr(sys.modules[parent], own, package)
