"""Standing in for what a codebase imports and does not find, or should not find."""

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
            for name in names[1:]:
                parent, _, own = name.rpartition(".")
                setattr(placed[parent], own, placed[name])
    sys.modules.update(placed)
    try:
        yield
    finally:
        for name in placed:
            del sys.modules[name]


@contextmanager
def hidden(*packages: str) -> Iterator[None]:
    """Within this, those of the packages that are not imported yet seem not to be installed."""
    waiting = [name for name in packages if name not in sys.modules]
    sys.modules.update(dict.fromkeys(waiting))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in waiting:
            del sys.modules[name]


@contextmanager
def with_old_name(module: ModuleType, name: str, value: Any) -> Iterator[None]:
    """Within this, the module has a name again that it has dropped."""
    had = name in vars(module)
    vars(module).setdefault(name, value)
    try:
        yield
    finally:
        if not had:
            del vars(module)[name]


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
