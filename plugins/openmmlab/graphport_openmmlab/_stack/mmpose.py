"""Importing mmpose, which is installed without its requirements: two of them no longer build."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from graphport_openmmlab._stack.absent import placeholders

#: mmpose imports these for its data sets, metrics and one decoder. No supported model calls them.
_UNUSED = {"xtcocotools": ("coco", "cocoeval", "mask"), "munkres": (), "json_tricks": ()}


def register(load: Callable[[str], ModuleType]) -> None:
    """``load`` imports a module, or explains why it does not import."""
    with placeholders(_UNUSED):
        load("mmpose.datasets")
        load("mmpose.models")
    # A model's config can name a file of keypoints, which mmpose would run as Python.
    vars(load("mmpose.datasets.datasets.utils"))["Config"] = SimpleNamespace(fromfile=_read_as_data)


def _read_as_data(path: str) -> Any:
    from mmengine import ConfigDict

    from graphport_mmconfig import read_config

    return ConfigDict(read_config(Path(path)))
