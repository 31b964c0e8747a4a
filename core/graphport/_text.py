"""Reading the text files that users write, however their editor saved them."""

from __future__ import annotations

import codecs
import json
from pathlib import Path
from typing import Any

from graphport._errors import RequestError
from graphport._inputs import depends_on
from graphport._limits import MOST_TEXT_BYTES
from graphport._strays import refuse_failed_download

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark it starts with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path) -> str:
    """The file's text with ``\\n`` line ends. Takes UTF-8, and UTF-16 or 32 with a mark."""
    return read_short_text(path, MOST_TEXT_BYTES)


def read_short_text(path: Path, most_bytes: int) -> str:
    depends_on(path)
    data = _read_bytes(path, most_bytes)
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig")
    fix = "Check that this is the right file, and save it as UTF-8."
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise RequestError(f"{path}, line {line}: this is not UTF-8 text.", fix) from error
    if "\0" in text:
        raise RequestError(f"{path} holds NUL bytes, so it is not UTF-8 text.", fix)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path) -> Any:
    """The file's JSON value, read like :func:`read_text`."""
    return parse_json(read_text(path), path)


def parse_json(text: str, path: Path) -> Any:
    try:
        return json.loads(text)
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


def _read_bytes(path: Path, most: int) -> bytearray:
    data = bytearray()
    try:
        with path.open("rb") as file:
            size = path.stat().st_size
            while size <= most and (block := file.read(1 << 20)):  # a pipe has no size
                data += block
                size = max(size, len(data))
    except OSError as error:
        raise RequestError(f"Cannot read {path}: {error.strerror}.", "Check the path.") from error
    if size > most:
        raise RequestError(
            f"{path} is over the limit of {most // 2**20:,} MiB for such a file.",
            "Check that this is the right file.",
        )
    return data
