"""Runs statements: as data and, only if that is refused and the config is trusted, as code."""

from __future__ import annotations

import ast
import pkgutil
import sys
import traceback
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from graphport.plugin import UnavailableError, brief, depends_on, note
from graphport_mmconfig._classes import is_type_key, looks_like_class
from graphport_mmconfig._imports import Uses, bound_name
from graphport_mmconfig._inheritance import Inherited, rebuild
from graphport_mmconfig._interpreter import interpret
from graphport_mmconfig._library import Symbol
from graphport_mmconfig._limits import Budget
from graphport_mmconfig._refusal import NotDataError, as_refusal, place

_MODULE = "config"


def run(
    statements: list[ast.stmt],
    given: dict[str, Any],
    name: str,
    budget: Budget,
    *,
    trust: bool,
    lazy: bool,
) -> dict[str, Any]:
    """The settings and imported symbols that the statements leave, from copies of ``given``.

    ``lazy`` says that the file has no ``_base_``.
    """
    names, uses = _namespace(given), Uses(statements, lazy=lazy)
    try:
        interpret(statements, uses, names, budget)
    except NotDataError as refusal:
        if not trust:
            raise
        note(f"{place(name, refusal.line)}: {refusal.cause}, so the config is executed.")
        names = _namespace(given)  # afresh: the attempt as data may have changed values
        _execute(statements, uses, names, name)
        names = {key: value for key, value in names.items() if not key.startswith("__")}
        budget.weigh(names)
        _name_classes(names)
        names = {key: _symbol(value) or value for key, value in names.items()}
    return {k: v for k, v in names.items() if not (k.startswith("__") or callable(v))}


def _namespace(given: dict[str, Any]) -> dict[str, Any]:
    return {**rebuild(given, Inherited), "__name__": _MODULE}


def _symbol(value: Any) -> Symbol | None:
    """What stands for a module, or for a class or function that can be imported again."""
    if isinstance(value, Symbol):
        return value
    if isinstance(value, ModuleType):
        return Symbol(value.__name__)
    module = getattr(value, "__module__", None) if callable(value) else None
    if module not in (None, _MODULE, "builtins") and hasattr(value, "__qualname__"):
        return Symbol(f"{module}.{value.__qualname__}")
    return None


def _name_classes(part: Any) -> None:
    """Give executed text the dotted names that reading it as data would have given."""
    if isinstance(part, dict):
        part.update({k: s.name for k, v in part.items() if is_type_key(k) and (s := _symbol(v))})
        part = list(part.values())
    if isinstance(part, list | tuple):
        for each in part:
            _name_classes(each)


def _without_class_imports(
    statements: list[ast.stmt], uses: Uses, names: dict[str, Any]
) -> Iterator[ast.stmt]:
    """As in mmengine, a class that is only named is not imported: its package may not import."""
    for node in statements:
        match node:
            case ast.ImportFrom(str(module), aliases, 0) if (
                module.partition(".")[0] not in sys.stdlib_module_names
            ):
                for alias in aliases:
                    name, dotted = bound_name(alias), f"{module}.{alias.name}"
                    # A constant of the user's may stand under a key such as `norm_type`.
                    needed = name in uses.as_values or not looks_like_class(dotted)
                    if needed or name == "*" or uses.has_effect(node, alias):
                        yield ast.copy_location(ast.ImportFrom(module, [alias], 0), node)
                    else:
                        names[name] = Symbol(dotted)
            case _:
                yield node


def _execute(statements: list[ast.stmt], uses: Uses, names: dict[str, Any], name: str) -> None:
    depends_on(None)
    module = ast.Module(list(_without_class_imports(statements, uses, names)), [])
    try:
        for key, symbol in names.items():
            if isinstance(symbol, Symbol) and (
                key in uses.as_values
                or (key in uses.as_types and not looks_like_class(symbol.name))
            ):
                names[key] = pkgutil.resolve_name(symbol.name)
        exec(compile(module, name, "exec", dont_inherit=True), names)
    except (Exception, SystemExit) as error:
        frames = traceback.walk_tb(error.__traceback__)
        lines = [line for frame, line in frames if frame.f_code.co_filename == name]
        line = lines[-1] if lines else getattr(error, "lineno", None)
        if isinstance(error, ImportError):
            raise UnavailableError(
                f"{place(name, line)}: {brief(error)}.", "Install what the config imports."
            ) from error
        raise as_refusal(error, line) from error
