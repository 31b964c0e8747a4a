"""Parses a Python config, and separates what it inherits from what it does."""

from __future__ import annotations

import ast
import symtable
import sys
import warnings
from dataclasses import dataclass, field

from graphport_mmconfig._inheritance import BASE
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
