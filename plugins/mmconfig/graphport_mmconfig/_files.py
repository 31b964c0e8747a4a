"""Finding config files, and reading their text."""

from __future__ import annotations

import os.path
import tokenize
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from graphport.plugin import RequestError, depends_on, read_text
from graphport_mmconfig._limits import require_size
from graphport_mmconfig._refusal import RefusalError


def is_json(path: Path) -> bool:
    return path.name.lower().endswith((".json", ".json.txt"))


def is_file(path: Path) -> bool:
    """Unlike ``Path.is_file``, this is also false for a name that the system rejects."""
    depends_on(path)
    return os.path.isfile(path)  # noqa: PTH113


def normalised(path: Path) -> Path:
    """The absolute path, with links kept: bases are relative to the name that was used."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def package_folder(package: str) -> Path | None:
    """Where a top-level package is installed. It is not imported."""
    try:
        spec = find_spec(package) if package.isidentifier() else None
    except ValueError:  # a loaded module that has no spec, such as __main__
        return None
    folders = list(spec.submodule_search_locations or ()) if spec else []
    return Path(folders[0]) if folders else None


def read_source(path: Path) -> str:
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
