"""Finds and reads a config together with its bases."""

from __future__ import annotations

import ast
import json
import os.path
import tokenize
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from graphport.plugin import RequestError, UnavailableError, depends_on, note, read_text
from graphport_mmconfig._inheritance import BASE, mark_scope, merge_key, rebuild
from graphport_mmconfig._library import Symbol
from graphport_mmconfig._limits import MAX_FILES, Budget, require, require_size
from graphport_mmconfig._refusal import RefusalError, at_line, reported_for
from graphport_mmconfig._running import run
from graphport_mmconfig._syntax import (
    Script,
    fill_references,
    fill_text,
    follow_reference,
    parse_script,
    quote_references,
)

Config = dict[str, Any]
MissingBase = Callable[[str], Mapping[str, Any] | None]


def read_config(
    path: Path | str, *, trust: bool = False, missing_base: MissingBase | None = None
) -> Config:
    """Read the values of a config, merged with those of its bases.

    Args:
        path: A Python or JSON file.
        trust: Execute a file that cannot be read as data.
        missing_base: Gets each base that does not exist, as the config writes it. It returns that
            base's resolved values, or None.
    """
    return _settings(_Reader(trust, missing_base).read_file(Path(path)))


def parse_config(text: str, *, name: str, trust: bool = False) -> Config:
    """The values of Python config text that has no file and so no bases. Messages use ``name``."""
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    with reported_for(name):
        return _settings(_Reader(trust, None).read_text(text, _Source(name, None)))


def _settings(names: Config) -> Config:
    """Without what was imported, which only ``read_base()`` passes on."""
    return {key: value for key, value in names.items() if not isinstance(value, Symbol)}


@dataclass(frozen=True)
class _Source:
    name: str
    #: Absolute. None for the text in a checkpoint.
    path: Path | None

    @property
    def folder(self) -> Path:
        if self.path is None:
            raise RefusalError(
                "a config in a checkpoint cannot inherit from files",
                "Give the config file with --config FILE.",
            )
        return self.path.parent


class _Reader:
    """One reading: its limits hold for all the files together."""

    def __init__(self, trust: bool, missing_base: MissingBase | None) -> None:
        self._trust = trust
        self._missing_base = missing_base
        self._budget = Budget()
        self._files_read = 0
        self._unfinished: list[Path] = []

    def read_file(self, path: Path) -> Config:
        with reported_for(str(path)):
            text = _read_source(path)
            if not self._unfinished and not text.strip():  # a base may be empty
                raise RefusalError("the file is empty", "Check that this is the right file.")
            self._unfinished.append(path.resolve())
            config = self.read_text(text, _Source(str(path), _normalised(path)))
            self._unfinished.pop()
            return config

    def read_text(self, text: str, source: _Source) -> Config:
        text = fill_text(text, source.name, source.path, trust=self._trust)
        self._budget.pay_to_parse(text)
        if source.path and _is_json(source.path):
            own = _parse_json(text)
            return self._merge(self._inherit(own.pop(BASE, []), source), own, {}, source)
        script = parse_script(text)
        inherited: Config = {}
        if script.bases:
            with at_line(script.bases.lineno):
                inherited = self._inherit(self._run([script.bases], {}, source).get(BASE), source)
        given = {BASE: inherited}
        for statement in script.imports:
            with at_line(statement.lineno):
                given.update(self._import(statement, source))
        lazy = script.bases is None
        referenced = self._follow(script, inherited)
        own = self._run(script.body, given | referenced, source, lazy=lazy)
        # As in mmengine, a reference also sees what the file changes in its bases further down.
        if (changed := self._follow(script, own.get(BASE, inherited))) != referenced:
            own = self._run(script.body, given | changed, source, lazy=lazy)
        return self._merge(own.pop(BASE, inherited), own, script.lines, source)

    def _follow(self, script: Script, inherited: Config) -> Config:
        values = {}
        for reference in script.references:
            with at_line(reference.line):
                values[reference.name] = follow_reference(reference.path, inherited, self._budget)
        return values

    def _run(
        self, statements: list[ast.stmt], given: Config, source: _Source, *, lazy: bool = False
    ) -> Config:
        return run(statements, given, source.name, self._budget, trust=self._trust, lazy=lazy)

    def _merge(
        self, inherited: Config, own: Config, lines: dict[str, int], source: _Source
    ) -> Config:
        self._budget.weigh(inherited)
        merged: Config = rebuild(inherited)
        for key, value in own.items():
            if isinstance(value, Symbol) and key in merged:
                continue  # an import does not replace an inherited setting
            with at_line(lines.get(key)):
                self._budget.weigh(value)
                merge_key(merged, key, rebuild(fill_references(value, inherited, self._budget)))
        if merged.pop("_deprecation_", None):
            note(f"{source.name} says that it is deprecated.")
        return merged

    def _inherit(self, bases: object, source: _Source) -> Config:
        """The values of all that ``_base_`` names."""
        inherited: Config = {}
        for base in bases if isinstance(bases, list | tuple) else [bases]:
            if not isinstance(base, str):
                raise RefusalError(f"{BASE} is not a path or a list of paths")
            package, separator, inner = base.partition("::")
            if separator:
                values = _settings(self._read_base(base, source, package, f".mim/configs/{inner}"))
                mark_scope(values, package)
            else:
                values = _settings(self._read_base(base, source, None, base))
            if repeated := sorted(map(str, inherited.keys() & values.keys())):
                raise RefusalError(
                    f"{base} and an earlier base both define {', '.join(repeated)}",
                    "Keep each top-level name in one of the bases.",
                )
            inherited.update(values)
        return inherited

    def _import(self, statement: ast.ImportFrom, source: _Source) -> Config:
        """The values that one import under ``read_base()`` binds."""
        written = "." * statement.level + str(statement.module)
        parts = str(statement.module).split(".")
        package = None if statement.level else parts.pop(0)
        relative = "../" * (statement.level - 1) + "/".join(parts) + ".py"
        values = self._read_base(written, source, package, relative)
        if statement.names[0].name == "*":
            return values
        for alias in statement.names:
            if alias.name not in values:
                raise RefusalError(f"{written} does not define {alias.name}")
            self._budget.weigh(values[alias.name])
        return {alias.asname or alias.name: values[alias.name] for alias in statement.names}

    def _read_base(
        self, written: str, source: _Source, package: str | None, relative: str
    ) -> Config:
        folder: Path | None = source.folder  # refuses a checkpoint's text, whatever the base
        self._files_read += 1
        require(self._files_read, MAX_FILES, "there are more than {} bases")
        if package is not None:
            folder = _folder_with(package, relative, source.folder)
        relative = relative.replace("\\", "/")
        if relative.startswith("//") and not self._trust:  # Windows would log in to that host
            raise RefusalError(
                f"the base {written} is on another machine",
                "Copy it here, or pass --trust-config if you trust the config.",
            )
        path = folder and _normalised(folder / relative)
        if path and is_file(path):
            if path.resolve() in self._unfinished:
                raise RefusalError(f"inheriting from {written} leads in a circle")
            return self.read_file(path)
        supplied = self._missing_base(written) if self._missing_base else None
        if supplied is not None:
            return dict(rebuild(supplied))
        if path is None:
            raise UnavailableError(
                f"{source.name} inherits from {written}, but {package} is not installed.",
                "Install that package, or give a config that has its bases merged in.",
            )
        fix = "Keep the config in its place among its bases, or give one that has them merged in."
        if package is not None and relative.startswith("configs/"):
            fix = (
                f"The wheel of {package} may lack its pure-Python configs. Keep the config inside "
                f"a copy of {package}'s source, or give one that has its bases merged in."
            )
        raise RefusalError(f"the base {written} is not at {path}", fix)


def _folder_with(package: str, relative: str, start: Path) -> Path | None:
    """The installed package or, where that lacks the file, a source tree around the config."""
    installed = _package_folder(package)
    around = [folder / package for folder in (start, *start.parents) if package.isidentifier()]
    candidates = filter(None, [installed, *around])
    return next((each for each in candidates if is_file(each / relative)), installed)


def _parse_json(text: str) -> Config:
    try:
        values = json.loads(quote_references(text))
    except json.JSONDecodeError as error:
        raise RefusalError(f"this is not valid JSON ({error.msg})", line=error.lineno) from None
    except ValueError as error:  # an integer with thousands of digits
        raise RefusalError(f"this is not valid JSON ({error})") from None
    if not isinstance(values, dict):
        raise RefusalError("the top level is not a JSON object")
    return values


def _is_json(path: Path) -> bool:
    return path.name.lower().endswith((".json", ".json.txt"))


def is_file(path: Path) -> bool:
    """Unlike ``Path.is_file``, this is also false for a name that the system rejects."""
    depends_on(path)
    return os.path.isfile(path)  # noqa: PTH113


def _normalised(path: Path) -> Path:
    """The absolute path, with links kept: bases are relative to the name that was used."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def _package_folder(package: str) -> Path | None:
    """Where a top-level package is installed. It is not imported."""
    try:
        spec = find_spec(package) if package.isidentifier() else None
    except ValueError:  # a loaded module that has no spec, such as __main__
        return None
    folders = list(spec.submodule_search_locations or ()) if spec else []
    return Path(folders[0]) if folders else None


def _read_source(path: Path) -> str:
    if not is_file(path):
        raise RefusalError("there is no file of this name", "Give the path of a config file.")
    if path.suffix.lower() not in (".py", ".json", ".txt"):
        raise RefusalError(
            "only Python (.py) and JSON (.json) configs are read",
            "Check that this is the config, and save it in one of those forms.",
        )
    require_size(path.stat().st_size)
    try:
        return read_text(path)
    except RequestError:
        # Python lets a `# coding:` line name another encoding.
        with suppress(OSError, SyntaxError, LookupError, ValueError), tokenize.open(path) as file:
            if not file.encoding.startswith("utf"):
                return file.read()
        raise
