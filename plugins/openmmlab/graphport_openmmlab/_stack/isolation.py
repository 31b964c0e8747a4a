"""Hiding from the caller what a conversion has imported of OpenMMLab's libraries.

Those imports rest on workarounds, and add classes to the registries of the libraries that the
caller has imported. So they are undone when the conversion ends. The next conversion redoes them
from a record, since importing again takes seconds.

The record is dropped once the caller imports the same modules. So this package imports the
libraries inside functions only, and keeps none of their classes.
"""

from __future__ import annotations

import sys
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.machinery import ExtensionFileLoader
from itertools import dropwhile
from types import FunctionType, ModuleType
from typing import Any

from graphport_openmmlab._stack import LIBRARIES
from graphport_torch import preserved_state

_ABSENT = object()


@dataclass(frozen=True)
class _Change:
    """One entry of a dict, before and after a conversion."""

    table: dict[Any, Any]
    key: Any
    before: Any
    after: Any

    def set(self, value: Any) -> None:
        if value is _ABSENT:
            self.table.pop(self.key, None)
        else:
            self.table[self.key] = value


_undone: list[_Change] = []


@contextmanager
def isolated() -> Iterator[None]:
    """The loader's context. The caller's own modules and registered classes stay usable in it."""
    with preserved_state(), ExitStack() as restore:
        restore.callback(sys.path.__setitem__, slice(None), sys.path.copy())
        # The caller's default scope would change which classes are built, and its logger would
        # get the libraries' messages.
        for manager in _managers():
            restore.callback(setattr, manager, "_instance_dict", manager._instance_dict)
            manager._instance_dict = OrderedDict()
        restore.callback(_undo, sys.modules.copy(), [(each, each.copy()) for each in _tables()])
        if all(each.table.get(each.key, _ABSENT) is each.before for each in _undone):
            for change in _undone:
                change.set(change.after)
        yield


def _undo(modules: dict[str, Any], tables: list[tuple[dict[Any, Any], dict[Any, Any]]]) -> None:
    _undone[:] = _imports_since(modules)
    for table, old in tables:
        for key in old | table:
            before, after = old.get(key, _ABSENT), table.get(key, _ABSENT)
            if before is not after:
                _undone.append(_Change(table, key, before, after))
    for change in _undone:
        change.set(change.before)


def _imports_since(before: dict[str, Any]) -> Iterator[_Change]:
    """The new modules of the libraries, and of packages that build on them (custom_imports)."""
    new = {name: module for name, module in sys.modules.copy().items() if name not in before}
    packages = set(LIBRARIES)
    # A module enters the table anew when it has run. Those before the libraries hold none of them.
    for name in dropwhile(lambda name: _package(name) not in LIBRARIES, sys.modules.copy()):
        if _package(name) not in packages and any(map(_is_openmmlab, _globals(new.get(name)))):
            packages.add(_package(name))
    for name, module in new.items():
        # A compiled module stays, since it may not start a second time.
        if _package(name) in packages and not _is_compiled(module):
            yield _Change(sys.modules, name, _ABSENT, module)
            parent, _, own = name.rpartition(".")
            if before.get(parent) and vars(before[parent]).get(own) is module:
                yield _Change(vars(before[parent]), own, _ABSENT, module)


def _tables() -> list[dict[Any, Any]]:
    """The dicts that an import may add to: registries, and such tables as mmdet's box types."""
    registries = sys.modules.get("mmengine.registry")
    if registries is None:
        return []
    tables = []
    for name, module in sys.modules.copy().items():
        in_library = _package(name) in LIBRARIES
        for value in _globals(module):
            if issubclass(type(value), registries.Registry):
                tables += [vars(value), value.module_dict, value.children]
            elif in_library and type(value) is dict:
                tables.append(value)
    return list({id(table): table for table in tables}.values())


def _managers() -> list[Any]:
    """mmengine's classes that keep a table of their instances, of which the last is current."""
    module = sys.modules.get("mmengine.utils.manager")
    return module.ManagerMixin.__subclasses__() if module else []


def _globals(module: Any) -> list[Any]:
    if not issubclass(type(module), ModuleType):
        return []
    names = object.__getattribute__(module, "__dict__").copy()  # vars() would run a lazy module
    names.pop("__builtins__", None)
    return list(names.values())


def _is_openmmlab(value: Any) -> bool:
    """It asks for types alone, since any other question may wake a lazy proxy."""
    kind = type(value)
    if kind is ModuleType:
        return _package(value.__name__) in LIBRARIES
    owner = value if issubclass(kind, type | FunctionType) else kind
    return _package(str(getattr(owner, "__module__", ""))) in LIBRARIES


def _is_compiled(module: Any) -> bool:
    return any(type(value) is ExtensionFileLoader for value in _globals(module))


def _package(name: str) -> str:
    return name.partition(".")[0]
