"""Reading images. In memory an image is uint8 BGR, as OpenCV has it."""

from __future__ import annotations

import io
import os
import re
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin

from graphport.plugin import (
    RequestError,
    depends_on,
    limit_tensors,
    pip_line,
    refuse_failed_download,
)
from graphport_vision._description import Array
from graphport_vision._video import is_video

MAX_PIXELS = 500_000_000
# Pillow knows more, and hands one of those, EPS, to Ghostscript to run.
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "PPM", "GIF", "JPEG2000", "AVIF")
_JPEG_END = b"\xff\xd9"
JPEG_PNG_OR_WEBP = re.compile(rb"\xff\xd8\xff|\x89PNG|RIFF....WEBP", re.DOTALL)
_HEIC = re.compile(rb"....ftyp(?:he[iv][cxms]|m[is]f1)", re.DOTALL)

_WHITE, _WHITE_OF_12_BITS = 2**16 - 1, 2**12 - 1
_PNG_DEPTH = 24
_PNM_MAXVAL = re.compile(rb"P[2356](?:(?:\s|#[^\n]*\n)+(\d+)){3}")
_MAX_SAMPLE_VALUE = 281


def read_image(item: object, upright: bool = True) -> Array:
    """Pixels from a path, encoded bytes, a PIL image or a BGR array. ``upright`` applies EXIF."""
    if isinstance(item, str | os.PathLike):
        return _decode(*open_picture(Path(item)), Path(item), upright)
    if isinstance(item, np.ndarray) and item.dtype == np.uint8 and item.shape[1:] in ((), (1,)):
        item = (
            item.tobytes() if JPEG_PNG_OR_WEBP.match(item[:12].tobytes()) else item
        )  # of cv2.imencode
    if isinstance(item, bytes | bytearray | memoryview):
        return _decode(_opened(bytes(item), None), bytes(item), None, upright)
    if isinstance(item, Image.Image):
        turned = ImageOps.exif_transpose(item) if upright else None
        item = _from_pillow(turned or item, "The image")
    fix = "Give a path, a file's bytes, a PIL image, or a uint8 BGR array [height, width, 3]."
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


def read_picture(path: Path, upright: bool = True) -> Image.Image:
    """The same pixels as ``read_image``, to draw on."""
    return Image.fromarray(np.ascontiguousarray(read_image(path, upright)[..., ::-1]))


def exif_orientation(path: Path) -> int:
    """What ``upright`` would apply, from 1 to 8. Pillow turns a TIFF in any case."""
    picture, data = open_picture(path)
    return 1 if picture.format == "TIFF" else _orientation(picture, data)


def limit_pixels(height: int, width: int, what: str) -> None:
    if height * width > MAX_PIXELS:
        raise RequestError(
            f"{what} is {height}x{width}, over the limit of {MAX_PIXELS:,} pixels.",
            "Make it smaller, or cut it into tiles.",
        )


def open_picture(path: Path) -> tuple[Image.Image, bytes]:
    """The picture, of which only the header has been decoded, and the file's bytes."""
    depends_on(path)
    if is_video(path) and path.exists():
        fix = "Give images here. `run` takes videos, and so does a predictor's `stream`."
        raise RequestError(f"{path} is a video.", fix)
    try:
        limit_tensors(path.stat().st_size, str(path))
        # From memory, since OpenCV fails on some non-ASCII paths. A device would never end.
        data = b"" if path.is_char_device() else path.read_bytes()
    except OSError as error:
        raise RequestError(f"Cannot read {path}: {error.strerror}.", "Check the path.") from error
    return _opened(data, path), data


def _opened(data: bytes, path: Path | None) -> Image.Image:
    Image.init()
    # Not Image.open, whose own limit is below the photos of some phones.
    for opener, accepts in filter(None, map(Image.OPEN.get, _FORMATS)):
        with suppress(Exception):  # damaged headers raise many types
            if accepts and accepts(data[:16]) is True:
                picture: Image.Image = opener(io.BytesIO(data), "")
                break
    else:
        if not _HEIC.match(data):
            raise _damaged(path)
        picture = _opened_heic(data, path)
    limit_pixels(picture.height, picture.width, _name(path))
    return picture


def _opened_heic(data: bytes, path: Path | None) -> Image.Image:
    """The library turns it upright, as the format demands, and takes its orientation away."""
    try:
        from pillow_heif import HeifImageFile
    except ImportError as error:
        raise RequestError(
            f"{_name(path)} is a HEIC photo, and the library for those is not installed.",
            f"Install it: {pip_line('install', 'pillow-heif')}",
        ) from error
    try:
        picture: Image.Image = HeifImageFile(io.BytesIO(data))
    except Exception as error:
        raise _damaged(path) from error
    return picture


def _name(path: Path | None) -> str:
    return str(path or "The encoded image")


def _decode(picture: Image.Image, data: bytes, path: Path | None, upright: bool) -> Array:
    try:
        # OpenCV is the quicker, and what most models were trained with. Its CMYK differs from
        # Pillow's, and what it does with the other formats' orientation depends on its version.
        if picture.format == "JPEG" and _lacks_only_end_marker(data):
            data += _JPEG_END
            picture = Image.open(io.BytesIO(data))
        if _is_deep(picture, data):
            pixels: Array | None = _read_deep(picture, data, _name(path))
        elif picture.format in ("JPEG", "PNG", "BMP", "PPM") and picture.mode != "CMYK":
            flags = cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION
            pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
        else:
            picture.load()  # which turns a TIFF, and takes its orientation away
            pixels = _from_pillow(picture, _name(path))
    except (RequestError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise RequestError(f"{_name(path)} is too large a TIFF file.", "Save it as PNG.") from error
    except Exception as error:
        raise _damaged(path) from error
    if pixels is None:
        raise _damaged(path)
    if upright and (orientation := _orientation(picture, data)) != 1:
        turned = Image.fromarray(pixels)
        turned.getexif()[ExifTags.Base.Orientation] = orientation
        return np.array(ImageOps.exif_transpose(turned))
    return np.ascontiguousarray(pixels)


def _lacks_only_end_marker(data: bytes) -> bool:
    """Decoders fill in what is cut off. If nothing is, bytes before the end marker go unread."""
    if data.rfind(_JPEG_END) > data.rfind(b"\xff\xda"):  # after the last scan's start
        return False
    ends = (_JPEG_END, b"\x55" * 64 + _JPEG_END, b"\xaa" * 64 + _JPEG_END)
    return len({Image.open(io.BytesIO(data + end)).tobytes() for end in ends}) == 1


def _orientation(picture: Image.Image, data: bytes) -> int:
    if picture.format == "PNG" and b"eXIf" not in data:  # Pillow would decode it all to know
        return 1
    with suppress(Exception):  # viewers overlook broken EXIF too
        return int(picture.getexif().get(ExifTags.Base.Orientation, 1))
    return 1


def _from_pillow(picture: Image.Image, name: str) -> Array:
    if picture.mode[0] in "IF":  # Pillow would clip these instead of scaling them
        values = np.asarray(picture)
        if picture.mode == "F" or not 0 <= values.min() <= values.max() < 2**16:
            raise RequestError(
                f"{name} holds floats or 32-bit numbers, whose range is not known.",
                "Save it with 8 or 16 bits for each channel.",
            )
        picture = Image.fromarray(_to_bytes(values, None, name))
    elif picture.mode == "P":
        picture = picture.convert("RGBA")  # or Pillow warns of the palette's transparency
    return np.asarray(picture.convert("RGB"))[..., ::-1]


def _damaged(path: Path | None) -> RequestError:
    if path is None:
        fix = "Give all bytes of a file such as a JPEG or PNG. Give bare pixels as an array."
        return RequestError("These bytes are not an image, or are damaged.", fix)
    refuse_failed_download(path)
    return RequestError(f"{path} is not an image, or is damaged.", "Replace or remove the file.")


def _is_deep(picture: Image.Image, data: bytes) -> bool:
    """Whether its white is not 255. Cameras often leave the upper bits of 16 unused."""
    if isinstance(picture, TiffImagePlugin.TiffImageFile):
        bits = picture.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, (1,))
        return 8 < max(bits) <= 16 and picture.mode in ("I;16", "I;16B", "RGB", "RGBA")
    if picture.format == "PNG":
        return data[_PNG_DEPTH] == 16
    return picture.format == "PPM" and _stated_white(picture, data) not in (None, 255)


def _read_deep(picture: Image.Image, data: bytes, name: str) -> Array:
    """uint8 BGR. A TIFF comes upright, and loses its orientation."""
    white = _stated_white(picture, data)
    if picture.format == "TIFF" and picture.mode.startswith("I"):
        values = np.repeat(np.asarray(picture)[..., None], 3, 2)
    elif picture.format == "TIFF":
        upright = _orientation(picture, data) == 1
        coarse = np.asarray(picture.convert("RGB"))[..., ::-1]  # Pillow drops the lower byte
        if not upright or white in (None, _WHITE):
            return _to_bytes(coarse.astype(np.uint16) << 8, white, name)
        values = _decoded(data)
    elif picture.format == "PPM" and (white or 0) < 255:  # Pillow scales these, and OpenCV some
        return np.asarray(picture.convert("RGB"))[..., ::-1]
    else:
        values = _decoded(data)
    # A PNG's values should span all 16 bits whatever sBIT says, and some writers leave them low.
    return _to_bytes(values, white if white and values.max() <= white else None, name)


def _to_bytes(values: Array, white: int | None, name: str) -> Array:
    if white is None and 0 < values.max() <= _WHITE_OF_12_BITS:
        raise RequestError(
            f"{name} uses at most 12 of its 16 bits, and does not say which value is white.",
            "Scale it to 8 or to all 16 bits. Read as it is, it would be nearly black.",
        )
    if white is None or white == _WHITE:
        return np.asarray(values >> 8, np.uint8)
    return np.asarray(np.rint(values * np.float32(255 / white)).clip(0, 255), np.uint8)


def _decoded(data: bytes) -> Array:
    flags = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION
    return np.asarray(cv2.imdecode(np.frombuffer(data, np.uint8), flags))


def _stated_white(picture: Image.Image, data: bytes) -> int | None:
    if isinstance(picture, TiffImagePlugin.TiffImageFile):
        bits = max(picture.tag_v2[TiffImagePlugin.BITSPERSAMPLE])
        stated = picture.tag_v2.get(_MAX_SAMPLE_VALUE, 2**bits - 1 if bits < 16 else 0)
        return int(np.max(stated)) or None
    if picture.format == "PNG":
        place = data.find(b"sBIT", 0, data.find(b"IDAT"))
        return 2 ** data[place + 4] - 1 if place > 0 else None
    found = _PNM_MAXVAL.match(data)
    return int(found[1]) if found else None
