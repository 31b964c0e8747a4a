"""A config's text: parsing it, and its ``{{...}}`` templates.

Parsing separates what a config inherits from what it does. A template stands for a file name, an
environment variable or an inherited value.
"""

from __future__ import annotations

import ast
import os
import re
import symtable
import sys
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from graphport.plugin import note
from graphport_mmconfig._inheritance import BASE
from graphport_mmconfig._limits import MAX_VARIABLES, Budget, require, require_size
from graphport_mmconfig._refusal import RefusalError


@dataclass(frozen=True)
class Reference:
    """A bare ``{{_base_.path}}``, and the name that stands for it in the script's body."""

    name: str
    path: str
    line: int


@dataclass
class Script:
    """The parts of a Python config."""

    #: The ``_base_ = ...`` statement.
    bases: ast.Assign | None = None
    #: The imports under ``with read_base():``.
    imports: list[ast.ImportFrom] = field(default_factory=list)
    body: list[ast.stmt] = field(default_factory=list)
    references: list[Reference] = field(default_factory=list)
    #: The line on which each top-level name is last assigned.
    lines: dict[str, int] = field(default_factory=dict)


def parse_script(text: str) -> Script:
    script = Script()
    for node in _parse(text).body:
        match node:
            case ast.Assign([ast.Name("_base_")]) if script.bases is None:
                script.bases = node
            case ast.ImportFrom("mmengine" | "mmengine.config", [ast.alias("read_base", None)]):
                pass
            case ast.With([ast.withitem(ast.Call(ast.Name("read_base")))], body):
                script.imports += map(_base_import, body)
            case ast.Expr(ast.Dict()) | ast.AnnAssign(value=None):
                raise RefusalError(
                    "this is valid Python but sets nothing, and looks like JSON or YAML",
                    "Write NAME = VALUE, or name a JSON file *.json. YAML is not read.",
                    node.lineno,
                )
            case _:
                _record_assignments(node, script.lines)
                script.body.append(_ReferenceNamer(script.references).visit(node))
    return script


def _parse(text: str) -> ast.Module:
    try:
        with warnings.catch_warnings():
            # Such as for the escape in '\d', which still means what its writer meant.
            warnings.simplefilter("ignore")
            if sys.version_info < (3, 11):
                # There, a very deep tree crashes ast.parse, while this raises RecursionError.
                symtable.symtable(text, "config", "exec")
            return ast.parse(text)
    except SyntaxError as error:
        raise RefusalError(f"this is not valid Python ({error.msg})", line=error.lineno) from None
    except ValueError as error:
        raise RefusalError(f"this is not valid Python ({error})") from None
    except MemoryError:  # how the parser says that its stack is full
        raise RecursionError from None


def _base_import(node: ast.stmt) -> ast.ImportFrom:
    if not isinstance(node, ast.ImportFrom) or node.module is None:
        raise RefusalError(
            "read_base() holds something other than `from MODULE import NAMES`", line=node.lineno
        )
    return node


def _record_assignments(statement: ast.stmt, lines: dict[str, int]) -> None:
    for node in ast.walk(statement):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            if node.id == BASE:
                raise RefusalError(
                    f"{BASE} is set twice, or not by a plain assignment",
                    f"List all bases in one `{BASE} = [...]` at the top level.",
                    node.lineno,
                )
            lines[node.id] = node.lineno


class _ReferenceNamer(ast.NodeTransformer):
    """Puts a name in the place of each bare ``{{_base_.x}}``, which parses as a set in a set."""

    def __init__(self, references: list[Reference]) -> None:
        self._references = references

    def visit_Set(self, node: ast.Set) -> ast.AST:
        match node.elts:
            case [ast.Set([ast.Attribute() as attribute])]:
                root, _, path = ast.unparse(attribute).partition(".")
                if root == BASE:
                    name = f"__reference_{len(self._references)}__"
                    self._references.append(Reference(name, path, node.lineno))
                    return ast.copy_location(ast.Name(name, ast.Load()), node)
        return self.generic_visit(node)


_FILE = re.compile(r"\{\{\s*(file(?:Dirname|Basename|BasenameNoExtension|Extname))\s*\}\}")
_VARIABLE = re.compile(r"""\{\{['"]? *\$(\w+) *: *(?! )([^\s{}]*?) *['"]?\}\}""")
_REFERENCE = re.compile(r"\{\{\s*_base_\.([\w.]+)\s*\}\}")
_STRING_OR_REFERENCE = re.compile(r'"(?:[^"\\]|\\.)*"?|' + _REFERENCE.pattern)


def fill_text(text: str, name: str, path: Path | None, *, trust: bool) -> str:
    """Fill in the templates that stand for source text. ``path`` is absolute."""

    def file_part(match: re.Match[str]) -> str:
        if path is None:
            note(f"{name} is not a file, so {{{{{match[1]}}}}} is left as it is.")
            return match[0]
        part = {
            "fileDirname": path.parent.as_posix(),
            "fileBasename": path.name,
            "fileBasenameNoExtension": path.stem,
            "fileExtname": path.suffix,
        }[match[1]]
        # No file name may end the string around it. Python and JSON share this escape.
        return re.sub(r"""['"\\{}\x00-\x1f]""", lambda found: f"\\u{ord(found[0]):04x}", part)

    def variable(match: re.Match[str]) -> str:
        key, default = match.groups()
        if trust and key in os.environ:
            note(f"{name} takes a value from the environment variable {key}.")
            return os.environ[key].replace("\\", "\\\\")
        if not default:
            raise RefusalError(
                f"${key} has no default",
                f"Add a default, or set {key}" + ("." if trust else " and pass --trust-config."),
                line=match.string.count("\n", 0, match.start()) + 1,
            )
        if not trust:
            note(f"{name} gets the default for ${key}: only --trust-config reads the environment.")
        return default

    require_size(len(text))
    require(len(_VARIABLE.findall(text)), MAX_VARIABLES, "the environment is used over {} times")
    text = _FILE.sub(file_part, _VARIABLE.sub(variable, text))
    require_size(len(text))
    return text


def quote_references(text: str) -> str:
    """Put each bare ``{{_base_.x}}`` of JSON text in quotes, so that it parses."""
    return _STRING_OR_REFERENCE.sub(lambda match: f'"{match[0]}"' if match[1] else match[0], text)


def follow_reference(path: str, inherited: dict[str, Any], budget: Budget) -> Any:
    """The value that ``{{_base_.path}}`` stands for."""
    found: Any = inherited
    for key in path.split("."):
        if not isinstance(found, dict) or key not in found:
            raise RefusalError(f"no base defines {path}")
        found = found[key]
    budget.weigh(found)
    return found


def fill_references(value: Any, inherited: dict[str, Any], budget: Budget) -> Any:
    """Resolve ``{{_base_.x}}`` in strings: alone it gives the value, within text its text."""
    if isinstance(value, dict):
        return {key: fill_references(item, inherited, budget) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [fill_references(item, inherited, budget) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    if not isinstance(value, str):
        return value
    if whole := _REFERENCE.fullmatch(value):
        return follow_reference(whole[1], inherited, budget)
    return _REFERENCE.sub(lambda match: str(follow_reference(match[1], inherited, budget)), value)
