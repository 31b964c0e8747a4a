"""Telling whether anything that a piece of work depended on has changed since."""

from __future__ import annotations

import hashlib
import logging
import os
import platform
import stat
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from graphport.plugin import is_litter, sha256

__all__ = ["Snapshot", "cpu_name", "installation"]

_ABSENT = "absent"
# When logging was imported, which is before any plugin. A newer module may differ from what runs.
_NOW = logging.makeLogRecord({})
_STARTED_NS = (_NOW.created - _NOW.relativeCreated / 1000) * 1e9


@dataclass
class Snapshot:
    """The files that some work reads. Give ``add`` to ``graphport.plugin.watch_inputs``."""

    #: By absolute path, as each was when it was first named. None if it cannot be read twice.
    fingerprints: dict[str, str | None] = field(default_factory=dict)
    #: False once the work has depended on something that no fingerprint shows.
    complete: bool = True

    def add(self, path: Path | None) -> None:
        if path and (name := str(path.absolute())) not in self.fingerprints:
            self.fingerprints[name] = _fingerprint(Path(name))
        self.complete &= bool(path and self.fingerprints[name])

    def record(self, ignored: Callable[[Path], bool]) -> dict[str, Any]:
        """JSON data for ``holds``: the files but for the ``ignored``, and the imported code."""
        inputs = {name: was for name, was in self.fingerprints.items() if not ignored(Path(name))}
        return {"inputs": inputs, "code": _imported_code()}

    def holds(self, record: Mapping[str, Any]) -> bool:
        """Whether the files and the code of an earlier ``record`` are unchanged."""
        return all(_stamp(name) == was for name, was in record["code"].items()) and all(
            was and was == (self.fingerprints.get(name) or _fingerprint(Path(name)))
            for name, was in record["inputs"].items()
        )


def changed_meanwhile(record: Mapping[str, Any]) -> bool:
    """Whether a module or a file has changed under the work that is just ending."""
    edited = any(state and state[1] > _STARTED_NS for state in record["code"].values())
    return edited or any(_fingerprint(Path(name)) != was for name, was in record["inputs"].items())


def installation() -> list[str]:
    """Changes whenever Python is upgraded, or a distribution is added, removed or upgraded."""
    found = (path.name for folder in sys.path for path in Path(folder).glob("*-info"))
    return [sys.version, *sorted(set(found))]


def cpu_name() -> str:
    """The processor's name, as far as the system tells it."""
    return _field("/proc/cpuinfo", "model name") or platform.processor() or platform.machine()


def cpu_features() -> str:
    return _field("/proc/cpuinfo", "flags") or _field("/proc/cpuinfo", "Features")


def _field(file: str, name: str) -> str:
    with suppress(OSError), Path(file).open(encoding="utf-8", errors="replace") as lines:
        for line in lines:
            key, _, value = line.partition(":")
            if key.strip() == name:
                return value.strip()
    return ""


def _fingerprint(path: Path) -> str | None:
    """Of a file's content, or of a folder's listing. None for what cannot be read twice."""
    try:
        mode = path.stat().st_mode
    except (OSError, ValueError):
        return _ABSENT
    try:
        if stat.S_ISDIR(mode):
            return _listing(path)
        return sha256(path) if stat.S_ISREG(mode) else None
    except OSError:
        return None


def _stamp(path: str) -> list[int]:
    """Changes whenever the file is written, even if its date is then set back."""
    try:
        state = os.stat(path)  # noqa: PTH116
    except OSError:
        return []
    return [state.st_size, state.st_mtime_ns, state.st_ctime_ns]


def _imported_code() -> dict[str, list[int]]:
    """The stamp of each module's file."""
    # Through __dict__, since lazy modules do work when an attribute is missing.
    spaces = (getattr(module, "__dict__", {}) for module in list(sys.modules.values()))
    names = (space.get("__file__") for space in spaces if space.get("__name__") != "__main__")
    return {name: _stamp(name) for name in names if isinstance(name, str)}


def _listing(folder: Path) -> str:
    """Links to folders are followed, as they are when inputs are sought, but each place once."""
    paths, visited = [], set()
    for home, folders, names in os.walk(folder, followlinks=True):
        real = os.path.realpath(home)
        paths += [real] if real in visited else [str(Path(home, name)) for name in names]
        kept = (name for name in folders if not is_litter(Path(name)))  # such as our workspace
        folders[:] = [] if real in visited else sorted(kept)
        visited.add(real)
    return hashlib.sha256(
        ascii([(path, _stamp(path)) for path in sorted(paths)]).encode()
    ).hexdigest()
