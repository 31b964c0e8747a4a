"""Placeholders for libraries that a codebase imports, and that no supported model calls."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any

from graphport.plugin import UnavailableError


@contextmanager
def placeholders(packages: Mapping[str, Sequence[str]]) -> Iterator[None]:
    """Within this, those of the packages that do not import seem to, with these submodules."""
    placed: dict[str, _Absent] = {}
    for package, parts in packages.items():
        names = [package, *(f"{package}.{part}" for part in parts)]
        try:
            for name in names:
                import_module(name)
        except (ImportError, AttributeError, ValueError):  # the last two if numpy is too new
            placed |= {name: _Absent(name) for name in names}
            vars(placed[package]).update({part: placed[f"{package}.{part}"] for part in parts})
    sys.modules.update(placed)
    try:
        yield
    finally:
        for name in placed:
            del sys.modules[name]


class _Absent(ModuleType):
    """Each of its names is a class, which fails when it is called after the imports."""

    def __getattr__(self, name: str) -> type:
        if name.startswith("__"):
            raise AttributeError(name)
        package = self.__name__.partition(".")[0]

        def refuse(*arguments: Any, **keywords: Any) -> None:
            if not isinstance(sys.modules.get(package), _Absent):
                raise UnavailableError(f"This model needs {package}.", f"Install {package}.")

        return type(name, (), {"__init__": refuse})
