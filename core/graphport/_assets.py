"""A model's assets, for work that needs some of them before there is a bundle."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from pathlib import Path

from graphport._scratch.workspace import scratch_folder
from graphport.plugin._data import Conversion


def assets_on_demand(conversion: Conversion) -> Callable[[str], Path]:
    """Writes each asset when it is first asked for. The files last as long as the result."""
    folders = ExitStack()

    @cache
    def locate(name: str) -> Path:
        path = folders.enter_context(scratch_folder()) / Path(name).name
        conversion.model.assets[name](path, conversion)
        return path

    weakref.finalize(locate, folders.close)
    return locate
