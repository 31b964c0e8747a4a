"""The cache on the disk: a zip file for each entry.

An entry is written aside and renamed, and a reader holds it open, so runs need no lock.
"""

from __future__ import annotations

import math
import os
import re
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from graphport.plugin import Registry, RequestError, Shell, scratch_folder, stage

_FOLDER, _LIMIT = "GRAPHPORT_CACHE", "GRAPHPORT_CACHE_MB"
_USUAL_MEGABYTES = 2000
# The folder may be one that holds other files. Only those with such names are ever removed.
_OURS = re.compile(r"stage-[0-9a-f]{64}\.zip")


@dataclass(frozen=True)
class Store:
    folder: Path
    #: In bytes. At 0 nothing is read or kept.
    limit: int

    @classmethod
    def from_environment(cls) -> Store:
        folder = os.environ.get(_FOLDER) or platformdirs.user_cache_path("graphport") / "stages"
        given = os.environ.get(_LIMIT, "").strip() or str(_USUAL_MEGABYTES)
        with suppress(ValueError):
            if 0 <= float(given) < math.inf:
                return cls(Path(folder).absolute(), int(float(given) * 1e6))
        raise RequestError(
            f"{_LIMIT} cannot be {given!r}.", "Set it to megabytes, or to 0 for no cache."
        )

    def path(self, key: str) -> Path:
        return self.folder / f"stage-{key}.zip"

    def write(self, key: str, members: Mapping[str, bytes | Path]) -> None:
        sizes = (len(m) if isinstance(m, bytes) else m.stat().st_size for m in members.values())
        if sum(sizes) > self.limit:
            return
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with scratch_folder(self._drafts) as scratch:
            with zipfile.ZipFile(scratch / key, "w", strict_timestamps=False) as archive:
                for name, member in members.items():
                    if isinstance(member, bytes):
                        archive.writestr(name, member)
                    else:
                        archive.write(member, name)
            (scratch / key).replace(self.path(key))
        self._trim()

    def files(self) -> dict[Path, os.stat_result]:
        """The least recently used first."""
        found = {}
        for path in self.folder.glob("stage-*"):
            if _OURS.fullmatch(path.name):
                with suppress(OSError):  # another run has just removed it
                    found[path] = path.stat()
        return dict(sorted(found.items(), key=lambda each: each[1].st_mtime_ns))

    def clear(self) -> None:
        with suppress(OSError), scratch_folder(self._drafts):  # which removes those of killed runs
            pass
        for path in self.files():
            path.unlink(missing_ok=True)

    @property
    def _drafts(self) -> Path:
        return self.folder / "stage"

    def _trim(self) -> None:
        files = self.files()
        total = sum(state.st_size for state in files.values())
        for path, state in files.items():
            if total > self.limit:
                with suppress(OSError):
                    path.unlink()
                total -= state.st_size


def main(shell: Shell, registry: Registry, /, clear: bool = False) -> None:
    with stage("cache"):
        store = Store.from_environment()
        if clear:
            store.clear()
        sizes = [state.st_size for state in store.files().values()]
    if shell.as_json:
        held = {"entries": len(sizes), "bytes": sum(sizes), "limit": store.limit}
        shell.json({"folder": str(store.folder), **held})
    else:
        megabytes = f"{sum(sizes) / 1e6:.1f} of {store.limit / 1e6:g} MB"
        shell.print(f"{store.folder}: {len(sizes)} entries, {megabytes}")
