"""Several renames that are all made, or all taken back by whoever comes next."""

from __future__ import annotations

import ctypes
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

_LIST = "moves.json"


def exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, where the system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    at_fdcwd, rename_exchange = -100, 2
    return rename is not None and not rename(
        at_fdcwd, bytes(first), at_fdcwd, bytes(second), rename_exchange
    )


def replace_all(workspace: Path, earlier: Sequence[Path], new: Sequence[tuple[Path, Path]]) -> None:
    """Move ``earlier`` into the workspace, and then each of ``new`` out of it, in their order."""
    moves = [*((path, workspace / f"earlier{n}") for n, path in enumerate(earlier)), *new]
    names = [[str(path.relative_to(workspace.parent)) for path in move] for move in moves]
    draft = workspace / f"{_LIST}.part"
    draft.write_text(json.dumps([workspace.stat().st_ino, names]), encoding="ascii")
    draft.replace(workspace / _LIST)
    try:
        for source, target in moves:
            source.rename(target)
        (workspace / _LIST).unlink()
    finally:
        take_back(workspace)


def take_back(workspace: Path) -> bool:
    """Undo an unfinished ``replace_all``. False if the workspace may still hold earlier files."""
    home = workspace.parent
    try:
        if not (workspace / _LIST).exists():
            return True
        inode, names = json.loads((workspace / _LIST).read_bytes())
        if inode != workspace.stat().st_ino:  # it came with a download, and could move anything
            return False
        for source, target in reversed(names):
            if not all(_lies_in(home, name) for name in (source, target)):
                return False
            if os.path.lexists(home / target) and not os.path.lexists(home / source):
                (home / target).rename(home / source)
        (workspace / _LIST).unlink()
    except (OSError, ValueError, TypeError):
        return False
    return True


def _lies_in(home: Path, name: str) -> bool:
    return not Path(name).anchor and ".." not in Path(name).parts and home / name != home
