"""Runs statements: as data and, only if that is refused and the config is trusted, as code."""

from __future__ import annotations

import ast
import traceback
from types import ModuleType
from typing import Any

from graphport.plugin import UnavailableError, brief, depends_on, note
from graphport_mmconfig._inheritance import Inherited, rebuild
from graphport_mmconfig._library import Symbol
from graphport_mmconfig._limits import Budget
from graphport_mmconfig._refusal import NotDataError, as_refusal, place
from graphport_mmconfig._statements import interpret


def run(
    statements: list[ast.stmt], given: dict[str, Any], name: str, budget: Budget, *, trust: bool
) -> dict[str, Any]:
    """The settings that the statements leave, when they start with copies of the ``given`` ones."""
    names = _namespace(given)
    try:
        interpret(statements, names, budget)
    except NotDataError as refusal:
        if not trust:
            raise
        note(f"{place(name, refusal.line)}: {refusal.cause}, so the config is executed.")
        names = _namespace(given)  # afresh: the attempt as data may have changed values
        _execute(statements, names, name)
    return {key: value for key, value in names.items() if _is_setting(key, value)}


def _namespace(given: dict[str, Any]) -> dict[str, Any]:
    return {**rebuild(given, Inherited), "__name__": "config"}


def _is_setting(key: str, value: object) -> bool:
    return not (key.startswith("__") or callable(value) or isinstance(value, Symbol | ModuleType))


def _execute(statements: list[ast.stmt], names: dict[str, Any], name: str) -> None:
    depends_on(None)
    try:
        exec(compile(ast.Module(statements, []), name, "exec", dont_inherit=True), names)
    except (Exception, SystemExit) as error:
        frames = traceback.walk_tb(error.__traceback__)
        lines = [line for frame, line in frames if frame.f_code.co_filename == name]
        line = lines[-1] if lines else getattr(error, "lineno", None)
        if isinstance(error, ImportError):
            raise UnavailableError(
                f"{place(name, line)}: {brief(error)}.", "Install what the config imports."
            ) from error
        raise as_refusal(error, line) from error
