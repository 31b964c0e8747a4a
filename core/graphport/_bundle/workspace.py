"""A scratch folder beside the output, and moving the finished work out of it.

Uses the standard library alone, since the supervisor clears up after a dead worker with it.
"""

from __future__ import annotations

import ctypes
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

_INFIX = ".graphport-"
_LAST = "manifest.json"  # a folder is a bundle once this is in it


def is_workspace(path: Path) -> bool:
    return path.name.startswith(".") and _INFIX in path.name


@contextmanager
def workspace(target: Path) -> Iterator[Path]:
    """A folder on the target's file system. It is gone afterwards, whatever happens."""
    home = _home(target)
    created = [folder for folder in (home, *home.parents) if not folder.exists()]
    home.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=f".{target.name}{_INFIX}", dir=home))
    try:
        with (folder / "lock").open("w") as lock:
            _try_lock(lock)
            yield folder
    finally:
        clear(folder)
        for empty in created:
            with suppress(OSError):  # it holds the output now
                empty.rmdir()


def sweep(target: Path) -> None:
    """Clear the workspaces that killed runs left for this target."""
    for home in (target.parent, target):
        with suppress(OSError):
            for folder in home.iterdir():
                if folder.name.startswith(f".{target.name}{_INFIX}") and _is_abandoned(folder):
                    clear(folder)


def clear(folder: Path) -> None:
    """Remove a workspace. If it holds the earlier bundle of an unfinished swap, put that back."""
    earlier, swapping = folder / "earlier", folder / "swapping"
    if earlier.is_dir() and swapping.is_file():
        name = folder.name[1:].rpartition(_INFIX)[0]
        target = folder.parent if swapping.read_text() == "inside" else folder.parent / name
        if not (target / _LAST).exists():
            target.mkdir(exist_ok=True)
            _move_entries(earlier, target)
    shutil.rmtree(folder, ignore_errors=True)


def move_into_place(finished: Path, target: Path) -> None:
    """Put a workspace's finished folder at the target, in place of what is there."""
    folder = finished.parent
    inside = folder.parent == target
    if not inside and not target.exists():
        finished.rename(target)
    elif inside or not _exchange(finished, target):
        (folder / "swapping").write_text("inside" if inside else "beside")
        earlier = folder / "earlier"
        if inside:
            earlier.mkdir()
            for entry in sorted(_entries(target), key=lambda entry: entry.name != _LAST):
                entry.rename(earlier / entry.name)
            _move_entries(finished, target)
        else:
            target.rename(earlier)
            finished.rename(target)
        (folder / "swapping").unlink()  # a folder with no manifest would look unfinished


def _home(target: Path) -> Path:
    # A mount point cannot be renamed, and a shell would be left behind in a renamed folder.
    stays = target.is_dir() and (
        os.path.ismount(target) or target == Path.cwd() or not os.access(target.parent, os.W_OK)
    )
    return target if stays else target.parent


def _entries(folder: Path) -> list[Path]:
    return [entry for entry in folder.iterdir() if not is_workspace(entry)]


def _move_entries(source: Path, target: Path) -> None:
    for entry in sorted(_entries(source), key=lambda entry: entry.name == _LAST):
        if entry.is_dir():
            shutil.rmtree(target / entry.name, ignore_errors=True)
        entry.replace(target / entry.name)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, where the system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    at_fdcwd, rename_exchange = -100, 2
    return rename is not None and not rename(
        at_fdcwd, bytes(first), at_fdcwd, bytes(second), rename_exchange
    )


def _is_abandoned(folder: Path) -> bool:
    try:
        with (folder / "lock").open("r+") as lock:
            return _try_lock(lock)
    except OSError:  # still being set up, or not ours
        return False


def _try_lock(file: IO[str]) -> bool:
    """Take a lock that ends with the process, however that ends."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True
