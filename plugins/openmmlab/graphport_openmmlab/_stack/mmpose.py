"""Importing mmpose, which is installed without its requirements: two of them no longer build."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

from graphport.plugin import UnavailableError

#: mmpose imports these for its data sets, metrics and one decoder. No supported model calls them.
_UNUSED = {"xtcocotools": (".coco", ".cocoeval", ".mask"), "munkres": ()}


def register(load: Callable[[str], ModuleType]) -> None:
    """``load`` imports a module, or explains why it does not import."""
    load("mmdet.models")  # mmpose imports it, and does not declare it
    with _placeholders():
        load("mmpose.datasets")
        load("mmpose.models")
    # A model's config can name a file of keypoints, which mmpose would run as Python.
    vars(load("mmpose.datasets.datasets.utils"))["Config"] = SimpleNamespace(fromfile=_read_as_data)


def _read_as_data(path: str) -> Any:
    from mmengine import ConfigDict

    from graphport_mmconfig import read_config

    return ConfigDict(read_config(Path(path)))


@contextmanager
def _placeholders() -> Iterator[None]:
    placed: list[str] = []
    for package, parts in _UNUSED.items():
        names = [package, *(package + part for part in parts)]
        try:
            for name in names:
                import_module(name)
        except (ImportError, ValueError):  # the latter if it was built for another numpy
            sys.modules.update({name: _Absent(name) for name in names})
            placed += names
    try:
        yield
    finally:
        for name in placed:
            del sys.modules[name]


class _Absent(ModuleType):
    """Any name can be imported from it, and fails when it is called."""

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        if name.startswith("__"):
            raise AttributeError(name)
        package = self.__name__.partition(".")[0]

        def refuse(*arguments: Any, **keywords: Any) -> NoReturn:
            raise UnavailableError(f"This part of mmpose needs {package}.", f"Install {package}.")

        return refuse
