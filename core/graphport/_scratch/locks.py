"""Locks that end with the process, however that ends."""

from __future__ import annotations

import os
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

# A turn is a few renames. One that lasts longer is some other program's lock on the folder.
_SECONDS_TO_WAIT = 20
_this_thread = threading.local()


def try_lock(descriptor: int) -> bool | None:
    """False if another holds the lock, and None if the file system has no locks."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError:
        return None
    return True


@contextmanager
def turn(target: Path) -> Iterator[bool]:
    """Keeps other runs from changing the target or its workspaces. Gives whether it could."""
    held: dict[Path, bool] = vars(_this_thread).setdefault("held", {})
    folder = target.parent
    if folder in held:
        yield held[folder]
        return
    with ExitStack() as stack:
        locked = None
        with suppress(OSError):  # there is no such folder yet, or it cannot be listed
            descriptor = _open_for_locking(folder)
            stack.callback(os.close, descriptor)
            end = time.monotonic() + _SECONDS_TO_WAIT
            while (locked := try_lock(descriptor)) is False and time.monotonic() < end:
                time.sleep(0.01)
        held[folder] = bool(locked)
        stack.callback(held.pop, folder)
        yield held[folder]


def _open_for_locking(folder: Path) -> int:
    if sys.platform == "win32":  # which cannot open a folder
        return os.open(Path(tempfile.gettempdir(), "graphport.lock"), os.O_RDWR | os.O_CREAT)
    return os.open(folder, os.O_RDONLY)
