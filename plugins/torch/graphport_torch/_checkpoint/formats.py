"""Recognising a file by its first bytes."""

from __future__ import annotations

import re
from enum import Enum, auto
from pathlib import Path

from graphport.plugin import RequestError, refuse_failed_download
from graphport_torch._checkpoint.errors import SAVE_STATE_DICT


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
    """Whether the file starts or is named like a checkpoint. It may still be a damaged one."""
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
            f"Cannot read {path}: {error.strerror}.", "Check the path and its rights."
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
