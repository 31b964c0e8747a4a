"""Putting off what libraries import and a conversion seldom uses. For the worker process only.

A listed import statement gives its module a proxy, which runs the import on first use. No proxy
enters ``sys.modules``, so any other import of the same module is the ordinary one.
"""

import builtins
import gc
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec, resolve_name
from pkgutil import get_importer
from typing import Any

#: By the package that imports them: "module", or "module:name" for a function or a class.
_LISTED: dict[str, set[str]] = {"onnx_ir": {"sympy", "onnx_ir._symbolic_shapes"}}
_plain = builtins.__import__


def declare(imports: Mapping[str, Sequence[str]]) -> None:
    """Take a plugin's list. It has no effect until ``enable``."""
    for package, targets in imports.items():
        if isinstance(targets, str):
            raise TypeError(f"its lazy imports for {package} are one text, and no sequence")
        _LISTED.setdefault(package, set()).update(targets)


def enable() -> None:
    """For the rest of this process."""
    builtins.__import__ = _import


def _import(
    name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
) -> Any:
    # Only a statement at a module's top level. Compiled code passes an empty list.
    is_statement = globals and globals is locals and (fromlist or fromlist is None)
    if is_statement and (listed := _LISTED.get(str(globals.get("__name__")).partition(".")[0])):
        module = resolve_name("." * level + name, globals.get("__package__"))
        proxy = _for_names(module, fromlist, listed) if fromlist else _for_module(module, listed)
        if proxy is not None:
            return proxy
    if not gc.isenabled() or (name in sys.modules and not fromlist):
        return _plain(name, globals, locals, fromlist, level)
    # Modules are no garbage, and searching them takes a fifth of the time of importing them.
    count = len(sys.modules)
    gc.disable()
    try:
        return _plain(name, globals, locals, fromlist, level)
    finally:
        if len(sys.modules) > count:  # these two move every object to the oldest generation
            gc.freeze()
            gc.unfreeze()
        gc.enable()


def _for_module(module: str, listed: set[str]) -> Any:
    """What ``import a.b`` gets for ``a``, or None if the statement is to run now."""
    if module not in listed or not _can_wait(module):
        return None
    proxy, path = _Proxy(partial(_load, module, module)), module
    while "." in path:
        path, _, own = path.rpartition(".")
        proxy = _Proxy(partial(_load, module, path), **{own: proxy})
    return proxy


def _for_names(module: str, names: Sequence[str], listed: set[str]) -> Any:
    """What ``from a import b, c`` takes its names from, or None."""
    proxies = {}
    for name in names:
        if (inner := f"{module}.{name}") in listed and _can_wait(inner):
            proxies[name] = _Proxy(partial(_load, inner, inner))
        elif f"{module}:{name}" in listed and _can_wait(module):
            proxies[name] = _Proxy(partial(_load, module, module, name))
    if not proxies:
        return None
    if others := [name for name in names if name not in proxies]:
        _import(module, fromlist=others)
    return _Proxy(partial(_load, module, module), **proxies)


def _can_wait(module: str) -> bool:
    """Not if it is absent, since the library may have a fallback. This imports no parent."""
    if module in sys.modules:
        return False
    path, *parts = module.split(".")
    spec = getattr(sys.modules[path], "__spec__", None) if path in sys.modules else find_spec(path)
    for part in parts:
        path += f".{part}"
        finders = map(get_importer, (spec and spec.submodule_search_locations) or ())
        spec = next(filter(None, (each and each.find_spec(path) for each in finders)), None)
    return spec is not None


def _load(module: str, holder: str, name: str | None = None) -> Any:
    _import(module)
    return getattr(import_module(holder), name) if name else import_module(holder)


class _Proxy:
    """In the place of a module, a function or a class."""

    __load: Callable[[], Any]

    def __init__(self, load: Callable[[], Any], /, **known: Any) -> None:
        vars(self).update(known, _Proxy__load=load)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__load(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__load(), name, value)

    def __dir__(self) -> list[str]:
        return dir(self.__load())

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self.__load()(*arguments, **keywords)

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, self.__load())

    def __subclasscheck__(self, kind: type) -> bool:
        return issubclass(kind, self.__load())

    def __mro_entries__(self, bases: object) -> tuple[type]:
        return (self.__load(),)

    def __reduce_ex__(self, protocol: object) -> Any:
        return self.__load, ()
