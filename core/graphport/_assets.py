"""A model's assets, for work that needs some of them before there is a bundle."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

from graphport._progress import observer
from graphport.plugin._data import Conversion


def assets_on_demand(conversion: Conversion) -> Callable[[str], Path]:
    """Writes each asset when it is first asked for. The files last as long as the result."""
    folders: list[tempfile.TemporaryDirectory[str]] = []

    @cache
    def locate(name: str) -> Path:
        folders.append(tempfile.TemporaryDirectory(prefix="graphport-"))
        observer.get().made_scratch(folders[-1].name)
        path = Path(folders[-1].name, Path(name).name)
        conversion.model.assets[name](path, conversion)
        return path

    return locate
