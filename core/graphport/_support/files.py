"""Reading users' files: as data only, within limits, and with a clear error for a wrong one."""

import hashlib
import json
import math
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import IO, Any, TypeVar

from graphport._support.atomic import is_workspace
from graphport._support.messages import RequestError, brief, note

T = TypeVar("T")
#: Added to the name of a graph's file, for the file of its external data.
DATA_SUFFIX = ".data"
# These lie far above real use.
_GIB = 2**30
_MOST_TENSOR_BYTES = 4 * _GIB
_LITTER = re.compile(
    r"\.DS_Store|\._.*|__MACOSX|Icon\r|(eh)?Thumbs\.db|desktop\.ini|.*:Zone\.Identifier"
    r"|\$RECYCLE\.BIN|System Volume Information|@eaDir",
    re.IGNORECASE,
)
# How each starts, what it is, and what to do.
_FAILED_DOWNLOADS = (
    (rb"\Z", "is empty", "Download or copy it again."),
    (
        rb"version https://git-lfs",
        "is a Git LFS pointer, not the file that it points to",
        "Run `git lfs pull` in its repository.",
    ),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html|head|\?xml)",
        "is an HTML or XML page, as a failed download leaves",
        "Open the link in a browser: it may need a login or a confirmation.",
    ),
)
_watchers: ContextVar[tuple[Callable[[Path | None], None], ...]] = ContextVar("inputs", default=())


def depends_on(path: Path | None) -> None:
    """Name the ``path`` of a file or folder before reading it, so that no stale result is served.

    The source, ``Model.files``, paths in options and what ``read_text`` reads are known already.
    None stands for what no file shows, such as code that is executed: nothing is then cached.
    """
    for watcher in _watchers.get():
        watcher(path)


@contextmanager
def watch_inputs(watcher: Callable[[Path | None], None]) -> Iterator[None]:
    """Call ``watcher`` with each path that is given to ``depends_on`` meanwhile."""
    token = _watchers.set((*_watchers.get(), watcher))
    try:
        yield
    finally:
        _watchers.reset(token)


def read_text(path: Path, most_bytes: int = 2 * _GIB) -> str:
    """The text at ``path``, with ``\\n`` line ends. A file of over ``most_bytes`` is refused."""
    depends_on(path)
    data = bytearray()
    try:
        with path.open("rb") as file:
            size = path.stat().st_size
            while size <= most_bytes and (block := file.read(1 << 20)):  # a pipe has no size
                data += block
                size = max(size, len(data))
    except OSError as error:
        raise RequestError(f"Cannot read {path}: {error.strerror}.", "Check the path.") from error
    if size > most_bytes:
        cause = f"{path} is over the limit of {most_bytes // 2**20:,} MiB for such a file."
        raise RequestError(cause, "Check that this is the right file.")
    fix = "Check that this is the right file, and save it as UTF-8."
    try:
        text = data.decode(json.detect_encoding(data))  # UTF-8, 16 or 32, with a mark or without
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise RequestError(f"{path}, line {line}: this is not UTF-8 text.", fix) from error
    if "\0" in text:
        raise RequestError(f"{path} holds NUL bytes, so it is not UTF-8 text.", fix)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(
    path: Path, most_bytes: int = 2 * _GIB, object_hook: Callable[[Any], Any] | None = None
) -> Any:
    """The JSON value at ``path``, read as ``read_text`` reads it.

    ``most_bytes`` is that function's, and ``object_hook`` is that of ``json.loads``.
    """
    text = read_text(path, most_bytes)
    try:
        return json.loads(text, object_hook=object_hook)
    except json.JSONDecodeError as error:
        refuse_failed_download(path)
        raise RequestError(
            f"{path}, line {error.lineno}: this is not valid JSON ({error.msg}).",
            "Check that this is the right file and that it is complete.",
        ) from error
    except ValueError as error:
        raise RequestError(f"{path} holds too long a number.", "Check the file.") from error
    except RecursionError as error:
        raise RequestError(f"{path} is nested too deeply.", "Check the file.") from error


def read_arrays(path: Path) -> Any:
    """The array of the .npy file at ``path``, or an .npz file's by name. Pickles are refused."""
    import numpy as np

    depends_on(path)
    try:
        with path.open("rb") as file:
            limit_tensors(_declared_bytes(file), f"The arrays of {path}")
            file.seek(0)
            loaded = np.load(file, allow_pickle=False)
            return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except (RequestError, MemoryError):
        raise
    except Exception as error:  # zipfile, zlib and numpy's parser each have errors of their own
        refuse_failed_download(path)
        raise RequestError(
            f"{path} holds no arrays of numbers. {brief(error)}",
            "Check the path, and write the file with numpy.save or numpy.savez.",
        ) from error


def _declared_bytes(file: IO[bytes]) -> int:
    zipped = file.read(2) == b"PK"
    file.seek(0)
    if not zipped:
        return _array_bytes(file)
    with zipfile.ZipFile(file) as archive:
        total = 0
        for entry in archive.infolist():
            with archive.open(entry) as member:
                total += max(_array_bytes(member), entry.file_size)
        return total


def _array_bytes(file: IO[bytes]) -> int:
    from numpy.lib import format

    old = format.read_magic(file) == (1, 0)
    shape, _, dtype = (format.read_array_header_1_0 if old else format.read_array_header_2_0)(file)
    return int(abs(math.prod(shape)) * max(dtype.itemsize, 1))


def readable(read: Callable[[Path], T], paths: Iterable[Path]) -> Iterator[tuple[Path, T]]:
    """Each of ``paths`` with what ``read`` makes of it. One that it refuses is noted and left out.

    If it refuses them all, the first refusal is raised.
    """
    refusals: list[RequestError] = []
    some_read = False
    for path in paths:
        try:
            item = read(path)
        except RequestError as error:
            cause = error.cause if str(path) in error.cause else f"{path}: {error.cause}"
            refusals.append(RequestError(cause, error.fix))  # without the frames that it holds
        else:
            some_read = True
            yield path, item
        while some_read and refusals:
            note(f"{refusals.pop(0).cause} It is left out.")
    if refusals:
        raise refusals[0]


def limit_tensors(nbytes: int, what: str) -> None:
    """Refuse ``nbytes`` over 4 GiB, before the tensors are made. ``what`` starts the sentence."""
    if nbytes > _MOST_TENSOR_BYTES:
        raise RequestError(
            f"{what} would take {min(nbytes, 2**90) / _GIB:,.1f} GiB, "
            f"over the limit of {_MOST_TENSOR_BYTES // _GIB} GiB.",
            "Check the file, and the size and batch that were asked for.",
        )


def is_litter(path: Path) -> bool:
    """Whether a file manager, an archiver or a running conversion has put ``path`` there."""
    return bool(_LITTER.fullmatch(path.name)) or is_workspace(path)


def refuse_failed_download(path: Path) -> None:
    """Raise ``RequestError`` if ``path`` is empty, a web page or a Git LFS pointer."""
    with suppress(OSError):
        if not path.is_file():
            return
        with path.open("rb") as file:
            head = file.read(512)
        for start, predicate, fix in _FAILED_DOWNLOADS:
            if re.match(start, head):
                raise RequestError(f"{path} {predicate}.", fix)


def sha256(path: Path) -> str:
    """The hash of the file at ``path``, in hexadecimal."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()
