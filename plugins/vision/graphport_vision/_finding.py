"""Finding a user's images in folders, whatever else lies there."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from graphport.plugin import RequestError, note
from graphport_onnx.inputs import files_below

_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm"}
    | {".pnm", ".avif"}
)
# Pictures that are not read from folders; leaving them out deserves a word.
_OTHER_PICTURES = frozenset({".heic", ".heif", ".gif", ".jxl", ".jp2", ".dng"})
# Data sets have one of these for each image, and opening them all would be slow.
_LABELS = frozenset({".txt", ".json", ".xml", ".csv", ".npy", ".npz"})
_JPEG_PNG_OR_WEBP = re.compile(rb"\xff\xd8\xff|\x89PNG|RIFF....WEBP", re.DOTALL)


def shipped_photos() -> list[Path]:
    return sorted((Path(__file__).parent / "photos").glob("*.jpg"))


def name_key(name: str) -> str:
    """Equal for names that differ in case, or in how macOS composes accents."""
    return unicodedata.normalize("NFC", name).casefold()


def is_image(path: Path) -> bool:
    """By its suffix, or else by its first bytes."""
    suffix = path.suffix.lower()
    if suffix in _SUFFIXES | _OTHER_PICTURES | _LABELS:
        return suffix in _SUFFIXES
    try:
        with path.open("rb") as file:
            return bool(_JPEG_PNG_OR_WEBP.match(file.read(12)))
    except OSError:
        return False


def find_images(paths: Sequence[Path]) -> dict[Path, Path]:
    """Each image among or below the paths, with its name relative to the path that led to it."""
    found: dict[Path, Path] = {}
    for path in paths:
        if not path.exists():
            raise RequestError(f"There is no file or folder {path}.", "Check the path.")
        if not path.is_dir():
            found[path] = Path(path.name)
            continue
        files = files_below(path)
        if others := [file for file in files if file.suffix.lower() in _OTHER_PICTURES]:
            example = others[0].relative_to(path)
            note(f"Left out {len(others)} pictures of other formats in {path}, such as {example}.")
        images = list(filter(is_image, files))
        if not images:
            kinds = ", ".join(sorted(suffix[1:] for suffix in _SUFFIXES))
            raise RequestError(f"There are no images in {path}.", f"These kinds are read: {kinds}.")
        found.update({file: file.relative_to(path) for file in images})
    return found
