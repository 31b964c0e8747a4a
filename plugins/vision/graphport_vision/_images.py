"""Finding and reading images. In memory an image is uint8 BGR, as OpenCV has it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageOps

from graphport.plugin import RequestError, depends_on, note
from graphport_vision._image_model import Array

_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm"}
)
# Pictures that are not read from folders; leaving them out deserves a word.
_OTHER_PICTURES = frozenset({".heic", ".heif", ".avif", ".gif", ".jxl", ".jp2", ".dng"})


def shipped_photos() -> list[Path]:
    return sorted((Path(__file__).parent / "photos").glob("*.jpg"))


def find_images(paths: Sequence[Path]) -> dict[Path, Path]:
    """Each image among or below the paths, with its name relative to the path that led to it."""
    found: dict[Path, Path] = {}
    for path in paths:
        if not path.exists():
            raise RequestError(f"There is no file or folder {path}.", "Check the path.")
        if not path.is_dir():
            found[path] = Path(path.name)
            continue
        names = [file.relative_to(path) for file in sorted(path.rglob("*")) if file.is_file()]
        names = [n for n in names if not any(p.startswith((".", "__MACOSX")) for p in n.parts)]
        images = [name for name in names if name.suffix.lower() in _SUFFIXES]
        if others := [name for name in names if name.suffix.lower() in _OTHER_PICTURES]:
            note(
                f"Left out {len(others)} pictures of other formats in {path}, such as {others[0]}."
            )
        if not images:
            kinds = ", ".join(sorted(suffix[1:] for suffix in _SUFFIXES))
            raise RequestError(f"There are no images in {path}.", f"These kinds are read: {kinds}.")
        found.update({path / name: name for name in images})
    return found


def read_image(item: object) -> Array:
    """Pixels from a path, a PIL image or a BGR array. EXIF rotation is applied."""
    if isinstance(item, str | os.PathLike):
        return _read_file(Path(item))
    if isinstance(item, Image.Image):
        upright = ImageOps.exif_transpose(item) or item
        if upright.mode.startswith("I;16"):  # Pillow would clip these instead of scaling them
            upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
        item = np.asarray(upright.convert("RGB"))[..., ::-1]
    fix = "Give a path, a PIL image, or a uint8 array [height, width, 3] in BGR order."
    if not isinstance(item, np.ndarray):
        raise RequestError(f"A {type(item).__name__} is not an image.", fix)
    if (
        item.dtype != np.uint8
        or item.size == 0
        or item.ndim < 2
        or item.shape[2:] not in ((), (1,), (3,), (4,))
    ):
        raise RequestError(f"An array of {item.dtype} {list(item.shape)} is not an image.", fix)
    pixels = np.atleast_3d(item)
    return np.ascontiguousarray(np.broadcast_to(pixels[..., :3], (*pixels.shape[:2], 3)))


def read_picture(path: Path) -> Image.Image:
    """The same pixels as ``read_image``, to draw on."""
    return Image.fromarray(np.ascontiguousarray(read_image(path)[..., ::-1]))


def _read_file(path: Path) -> Array:
    depends_on(path)
    try:
        data = np.frombuffer(path.read_bytes(), np.uint8)  # imread fails on some non-ASCII paths
    except OSError as error:
        raise RequestError(f"Cannot read {path}: {error.strerror}.", "Check the path.") from error
    try:
        pixels = cv2.imdecode(data, cv2.IMREAD_COLOR)
    except cv2.error:
        pixels = None
    if pixels is None:
        raise RequestError(f"{path} is not an image, or is damaged.", "Replace or remove the file.")
    return pixels
