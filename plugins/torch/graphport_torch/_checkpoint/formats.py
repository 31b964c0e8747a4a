"""Recognising a checkpoint by its first bytes, and telling the user what is wrong with one."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from pathlib import Path

from graphport.plugin import RequestError, brief, refuse_failed_download

_FETCH_AGAIN = "Download or copy it again."
AS_MODULE = "Then give the module to graphport.convert(module, example_inputs=...)."
SAVE_STATE_DICT = (
    "Where the model's code is installed, save its weights with "
    "torch.save(model.state_dict(), PATH) and convert that file."
)


class RefusalError(Exception):
    """Says what a file is, in words that follow its name, and what to do about it."""

    def __init__(self, predicate: str, fix: str) -> None:
        super().__init__(predicate, fix)
        self.predicate = predicate
        self.fix = fix


def cut_short() -> RefusalError:
    return RefusalError("is cut short", f"{_FETCH_AGAIN} Check that the disk is not full.")


def no_weights() -> RefusalError:
    return RefusalError("holds no named tensors", f"Check the path. {SAVE_STATE_DICT}")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn whatever goes wrong with a file into a RequestError that names it."""
    try:
        yield
    except RefusalError as refusal:
        raise RequestError(f"{path} {refusal.predicate}.", refusal.fix) from refusal
    except MemoryError:
        raise
    except Exception as error:  # malformed bytes can make the parsers raise almost any type
        raise RequestError(f"{path} is damaged ({brief(error)}).", _FETCH_AGAIN) from error


def first_few(items: Sequence[str], limit: int = 5) -> str:
    more = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + more


class Format(Enum):
    ZIP = auto()
    LEGACY = auto()
    SAFETENSORS = auto()


_SUFFIXES = (".pth", ".pt", ".bin", ".ckpt", ".safetensors", ".pth.tar")
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")

# Files that get mistaken for checkpoints: how each starts, what it is, and what to do.
_LOOKALIKES = (
    (rb"\x80[\x02-\x05]", "is a pickle that torch.save did not write", SAVE_STATE_DICT),
    (rb"\x1f\x8b", "is compressed with gzip", "Unpack it and give the checkpoint inside."),
    (
        rb".{257}ustar",
        "is a tar archive",
        "Unpack it and give the checkpoint inside. If it holds `pickle`, `tensors` and "
        "`storages`, it is from the earliest PyTorch: load it there and save it again.",
    ),
)


def is_checkpoint(path: Path) -> bool:
    """Whether a file starts or is named like a checkpoint. It may still be a damaged one.

    Args:
        path: The file, which need not exist.
    """
    if path.name.lower().endswith(_SUFFIXES):
        return not path.is_dir()
    try:
        head = _head(path) if path.is_file() else b""
    except OSError:
        return False
    found = _format(head)
    return b"/data.pkl" in head if found is Format.ZIP else found is not None


def identify(path: Path) -> Format:
    """The file's format, or an error that says what the file is instead."""
    if path.is_dir():
        raise RequestError(f"{path} is a folder.", "Give the checkpoint file itself.")
    try:
        head = _head(path)
    except FileNotFoundError as error:
        raise RequestError(f"{path} does not exist.", "Check the path.") from error
    except OSError as error:
        raise RequestError(
            f"Cannot read {path}: {error.strerror}.", "Check the path and its permissions."
        ) from error
    if found := _format(head):
        return found
    refuse_failed_download(path)
    for start, predicate, fix in _LOOKALIKES:
        if re.match(start, head, re.DOTALL):
            raise RequestError(f"{path} {predicate}.", fix)
    raise RequestError(
        f"{path} is not a PyTorch or safetensors checkpoint.",
        "Check that this is the right file and that it arrived whole.",
    )


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(512)


def _format(head: bytes) -> Format | None:
    if head[4:9] == b"\0\0\0\0{":  # the upper half of the header's length, then JSON
        return Format.SAFETENSORS
    if head.startswith(b"PK\x03\x04"):
        return Format.ZIP
    if head.startswith(b"\x80") and _LEGACY_MAGIC in head[:32]:
        return Format.LEGACY
    return None
