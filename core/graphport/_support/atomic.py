"""Temporary folders, and moving finished work out of them, safe against a kill at any moment."""

import json
import os
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

from graphport._support.messages import observer

_INFIX = ".graphport-"
_JOURNAL = "moves.json"
_LAST = "manifest.json"  # a folder is a bundle once this is in it
# A lock is held for a few renames. One that lasts longer is some other program's.
_SECONDS_TO_WAIT = 20
_this_thread = threading.local()


def is_workspace(path: Path) -> bool:
    return path.name.startswith(".") and _INFIX in path.name


@contextmanager
def scratch_folder(beside: Path | None = None) -> Iterator[Path]:
    """An empty temporary folder. If the process is killed, the next run removes it.

    With ``beside``, it is on the file system of that path, so that files can be renamed to it.
    """
    with workspace((beside or Path(tempfile.gettempdir(), "tmp")).resolve()) as folder:
        (folder / "files").mkdir()
        yield folder / "files"


@contextmanager
def workspace(target: Path) -> Iterator[Path]:
    """A folder for work that will replace ``target``. It is gone afterwards, whatever happens."""
    observer.get().record("target", str(target))
    home = _home(target)
    with ExitStack() as stack:
        for new in reversed([folder for folder in (home, *home.parents) if not folder.exists()]):
            stack.callback(_remove_if_empty, new)
        home.mkdir(parents=True, exist_ok=True)
        with directory_lock(target):
            sweep(target)
            folder = Path(tempfile.mkdtemp(prefix=_prefix(target), dir=home))
            stack.callback(_clear, folder, target)
            _try_lock(stack.enter_context((folder / "lock").open("w")).fileno())
        yield folder


def sweep(target: Path) -> None:
    """Clear the workspaces that killed runs left for this target, and restore what they moved."""
    for home in (target.parent, target):
        with suppress(OSError):
            for folder in [p for p in home.iterdir() if p.name.startswith(_prefix(target))]:
                with directory_lock(target) as alone:
                    if _is_abandoned(folder, alone):
                        _clear(folder, target)


@contextmanager
def directory_lock(target: Path) -> Iterator[bool]:
    """Keep other runs from changing ``target`` or its workspaces. Gives whether that worked."""
    held: dict[Path, bool] = vars(_this_thread).setdefault("held", {})
    folder = target.parent
    if folder in held:
        yield held[folder]
        return
    with ExitStack() as stack:
        locked = None
        with suppress(OSError):  # there is no such folder yet, or it cannot be listed
            if sys.platform == "win32":  # which cannot open a folder
                descriptor = os.open(Path(tempfile.gettempdir(), "graphport.lock"), os.O_CREAT)
            else:
                descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            end = time.monotonic() + _SECONDS_TO_WAIT
            while (locked := _try_lock(descriptor)) is False and time.monotonic() < end:
                time.sleep(0.01)
        held[folder] = bool(locked)
        stack.callback(held.pop, folder)
        yield held[folder]


def move_into_place(finished: Path, target: Path) -> None:
    """Put ``finished``, a file or folder directly in a workspace, in the place of ``target``."""
    folder = finished.parent
    with directory_lock(target):
        sweep(target)
        if folder.parent == target:
            new = [(entry, target / entry.name) for entry in _entries(finished)]
            _replace_all(folder, _entries(target)[::-1], new)
        elif target.exists():
            _keep_rights(target, finished)
            _replace_all(folder, [target], [(finished, target)])
        else:
            finished.rename(target)


def move_files_into_place(
    finished: Path,
    files: Sequence[Path],
    home: Path,
    stale: Sequence[Path],
    kept: Mapping[Path, Path],
) -> None:
    """Put these files of the finished folder into ``home``, in their order.

    The ``stale`` files go, and those in ``kept`` get the names there. All else stays as it is.
    """
    new = [(path, home / path.relative_to(finished)) for path in files]
    for path, place in new:
        place.parent.mkdir(parents=True, exist_ok=True)
        if place.is_file():
            _keep_rights(place, path)
    earlier = dict.fromkeys([*(place for _, place in reversed(new)), *stale])
    gone = [path for path in earlier if os.path.lexists(path) and path not in kept]
    _replace_all(finished.parent, gone, [*kept.items(), *new])


def backup_name(path: Path) -> Path:
    """NAME.bak, or else the first of NAME.bak2, NAME.bak3 and so on that is free."""
    names = (f"{path.name}.bak{number if number > 1 else ''}" for number in count(1))
    return next(p for p in map(path.with_name, names) if not os.path.lexists(p))


def _keep_rights(old: Path, new: Path) -> None:
    """Who may read an output is the user's choice, and outlasts its content."""
    if sys.platform != "win32":
        with suppress(OSError):  # only root can give a file away
            os.chown(new, -1, old.stat().st_gid)
            os.chown(new, old.stat().st_uid, -1)
    shutil.copystat(old, new)  # with any access control list
    os.utime(new)


def _replace_all(
    workspace: Path, earlier: Sequence[Path], new: Sequence[tuple[Path, Path]]
) -> None:
    """Move ``earlier`` into the workspace, and then each of ``new`` out of it, in their order."""
    moves = [*((path, workspace / f"earlier{n}") for n, path in enumerate(earlier)), *new]
    names = [[str(path.relative_to(workspace.parent)) for path in move] for move in moves]
    draft = workspace / f"{_JOURNAL}.part"
    draft.write_text(json.dumps([workspace.stat().st_ino, names]), encoding="ascii")
    draft.replace(workspace / _JOURNAL)
    try:
        for source, target in moves:
            source.rename(target)
        (workspace / _JOURNAL).unlink()
    finally:
        _take_back(workspace)


def _take_back(workspace: Path) -> bool:
    """Undo an unfinished ``_replace_all``. False if the workspace may still hold earlier files."""
    home = workspace.parent
    try:
        if not (workspace / _JOURNAL).exists():
            return True
        inode, names = json.loads((workspace / _JOURNAL).read_bytes())
        if inode != workspace.stat().st_ino:  # it came with a download, and could move anything
            return False
        for source, target in reversed(names):
            paths = map(Path, (source, target))
            if any(path.anchor or ".." in path.parts or not path.parts for path in paths):
                return False
            if os.path.lexists(home / target) and not os.path.lexists(home / source):
                (home / target).rename(home / source)
        (workspace / _JOURNAL).unlink()
    except (OSError, ValueError, TypeError):
        return False
    return True


def _try_lock(descriptor: int) -> bool | None:
    """False if another holds the lock, and None if the file system has no locks."""
    from filelock import lock_descriptor  # slow to import, and most commands lock nothing

    with suppress(OSError):
        return lock_descriptor(descriptor, blocking=False)
    return None


def _prefix(target: Path) -> str:
    return f".{target.name}{_INFIX}"


def _home(target: Path) -> Path:
    # A mount point cannot be renamed, and a shell would be left behind in a renamed folder.
    stays = target.is_dir() and (
        os.path.ismount(target) or target == Path.cwd() or not os.access(target.parent, os.W_OK)
    )
    return target if stays else target.parent


def _entries(folder: Path) -> list[Path]:
    entries = (entry for entry in folder.iterdir() if not is_workspace(entry))
    return sorted(entries, key=lambda entry: entry.name == _LAST)


def _clear(folder: Path, target: Path) -> None:
    with directory_lock(target):
        restored = _take_back(folder)
    if restored:
        shutil.rmtree(folder, ignore_errors=True)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _is_abandoned(folder: Path, alone: bool) -> bool:
    try:
        foreign = sys.platform != "win32" and folder.stat().st_uid != os.geteuid()
        if foreign or folder.is_symlink():
            return False
        with (folder / "lock").open("r+") as lock:
            return bool(_try_lock(lock.fileno()))
    except FileNotFoundError:  # a live one lacks it only while its maker locks the directory
        return alone
    except OSError:
        return False


def write_files(folder: Path, files: Mapping[str, Path | bytes]) -> None:
    """Put ``files`` into ``folder`` by name, in order: copies of paths, or contents.

    Its other files stay, and nobody sees half a file.
    """
    with scratch_folder(folder) as scratch:
        staged = scratch / "new"
        for name, content in files.items():
            (staged / name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, Path):
                shutil.copyfile(content, staged / name)
            else:
                (staged / name).write_bytes(content)
        if not folder.exists():
            staged.rename(folder)
            return
        for name in files:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (staged / name).replace(folder / name)
