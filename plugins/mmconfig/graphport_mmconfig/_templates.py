"""The ``{{...}}`` templates: file names, environment variables and inherited values."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

from graphport.plugin import note
from graphport_mmconfig._limits import MAX_VARIABLES, Budget, require, require_size
from graphport_mmconfig._refusal import RefusalError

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
                f"Write one in, or set {key}" + ("." if trust else " and pass --trust-config."),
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
