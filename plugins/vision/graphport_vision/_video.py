"""Reading and writing videos, one frame at a time.

With PyAV, since OpenCV's reader cannot tell a damaged video from one that has ended.
"""

from __future__ import annotations

import os
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from graphport.plugin import (
    RequestError,
    UnavailableError,
    pip_line,
    refuse_failed_download,
    scratch_folder,
)
from graphport_vision._description import Array

#: The suffixes of videos that are written, each with its encoder. The first is the usual one.
WRITTEN = dict.fromkeys((".mp4", ".mov", ".mkv", ".avi"), "h264") | {".webm": "libvpx-vp9"}
_OTHERS = "m4v mpg mpeg ts mts m2ts flv wmv ogv 3gp h264 h265 hevc mjpeg mjpg"
_SUFFIXES = frozenset({*WRITTEN, *(f".{each}" for each in _OTHERS.split())})
# FFmpeg goes by a file's content, and some of its formats are lists of other files or of URLs.
_SAFE = {
    "format_whitelist": "mov,matroska,avi,mpeg,mpegts,mpegvideo,flv,asf,ogg,h264,hevc,m4v,"
    "mjpeg,mpjpeg,jpeg_pipe",
    "protocol_whitelist": "none",
}
_USUAL_RATE = Fraction(25)
#: Headers round a duration, and need not count the last frame's own.
_SLACK_FRAMES, _SLACK_SECONDS = 1.5, 0.05
#: What an AVI's header says if it was written to a pipe.
_UNKNOWN_LENGTH = 2**30
#: Between two of Matroska's packets, for its own headers.
_MOST_SPARE_BYTES = 256
_TS_PACKET_BYTES = (188, 192, 204)
#: MPEG-TS flags a packet up to this many before the ones that are missing.
_TS_DELAY = 4


def is_video(item: object) -> bool:
    """Whether it is a path with a video's suffix."""
    if not isinstance(item, str | os.PathLike):
        return False
    return Path(item).suffix.lower() in _SUFFIXES and not Path(item).is_dir()


def import_av() -> Any:
    try:
        import av
    except ImportError as error:
        fix = f"Install it: {pip_line('install', 'av')}"
        raise UnavailableError("Videos need PyAV, which cannot be imported.", fix) from error
    return av


@dataclass(frozen=True)
class Display:
    """When a frame is shown, the frames per second of its video, and the shape of its pixels."""

    seconds: Fraction
    rate: Fraction
    pixel_aspect: Fraction


class Video:
    """A file's frames as BGR pixels, upright. If it is damaged, an error follows the good ones."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def __length_hint__(self) -> int:
        with _opened(self._path) as (container, stream):
            return _stated_frames(stream) or int(_stated_seconds(container, stream) * _rate(stream))

    def __iter__(self) -> Iterator[Array]:
        return (pixels for pixels, _ in self._decoded("bgr24"))

    def pictures(self) -> Generator[tuple[Image.Image, Display], None, None]:
        """The same frames, to draw on."""
        return ((Image.fromarray(pixels), display) for pixels, display in self._decoded("rgb24"))

    def _decoded(self, colours: str) -> Iterator[tuple[Array, Display]]:
        count, errors = 0, (import_av().FFmpegError, _DamagedError)
        with _opened(self._path) as (container, stream):
            rate, converter = _rate(stream), import_av().video.reformatter.VideoReformatter()
            try:
                for frame in _good_frames(container, stream, self._path.stat().st_size):
                    pixels = converter.reformat(frame, format=colours).to_ndarray()
                    turns = round(frame.rotation / 90)
                    upright = np.ascontiguousarray(np.rot90(pixels, turns))
                    aspect = Fraction(stream.sample_aspect_ratio or 1) ** (-1 if turns % 2 else 1)
                    seconds = count / rate if frame.pts is None else frame.pts * stream.time_base
                    yield upright, Display(seconds, rate, aspect)
                    count += 1
            except errors as error:
                raise RequestError(
                    f"{self._path} is damaged or cut off, after {count:,} good frames.",
                    "Copy it again, or record it again.",
                ) from error
        if not count:
            raise RequestError(f"{self._path} has no frames.", "Replace or remove the file.")


class _DamagedError(Exception):
    pass


def _good_frames(container: Any, stream: Any, file_size: int) -> Iterator[Any]:
    # Without this, a decoder hides damage by repeating parts of earlier frames.
    stream.codec_context.options = {"err_detect": "explode"}
    started = False
    for packet in _good_packets(container, stream, file_size):
        try:
            frames = stream.decode(packet)
        except import_av().InvalidDataError:
            # A video that was trimmed, or taken from a live stream, starts with frames that
            # depend on earlier ones. No player shows those.
            if started or packet is None or packet.is_keyframe:
                raise
            continue
        for frame in frames:
            if frame.is_corrupt:
                raise _DamagedError
            started = True
            yield frame


def _good_packets(container: Any, stream: Any, file_size: int) -> Iterator[Any]:
    """The stream's packets, and last None, which asks a decoder for the frames that it holds."""
    kind, slack = container.format.name, _SLACK_FRAMES / _rate(stream) + _SLACK_SECONDS
    last, end, doubtful = 0.0, file_size, 0
    # The sound's packets count too: a file is as long as its longest stream.
    for packet in filter(lambda each: each.size, container.demux()):
        times = [time * packet.time_base for time in (packet.pts, packet.dts) if time is not None]
        # These two readers skip what is damaged, which leaves a pause. A pause alone may be a
        # varying frame rate, spare bytes alone a header, and a flag alone a seam of two files.
        if kind.startswith("matroska") and packet.pos:
            doubtful, end = packet.pos - end > _MOST_SPARE_BYTES, packet.pos + packet.size
        elif kind == "mpegts":
            doubtful = _TS_DELAY if packet.is_corrupt else max(doubtful - 1, 0)
        if doubtful and times and min(times) > last + slack:
            raise _DamagedError
        last = max([last, *(time + (packet.duration or 0) * packet.time_base for time in times)])
        if packet.stream.index == stream.index:
            if packet.is_corrupt and kind != "mpegts":
                raise _DamagedError
            yield packet
    # Before the frames that the decoder holds: in a file that is cut off, they have gaps.
    if last and last + slack < _stated_seconds(container, stream):
        raise _DamagedError
    if kind == "mpegts" and all(file_size % size for size in _TS_PACKET_BYTES):
        raise _DamagedError
    yield None


def _stated_frames(stream: Any) -> int:
    return int(stream.frames) if stream.frames < _UNKNOWN_LENGTH else 0


def _stated_seconds(container: Any, stream: Any) -> float:
    if container.format.name == "avi":  # FFmpeg shortens its duration to what is left of the file
        return float(_stated_frames(stream) * stream.time_base)
    return float((container.duration or 0) / 1e6)


def _rate(stream: Any) -> Fraction:
    return Fraction(stream.average_rate or stream.guessed_rate or _USUAL_RATE)


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Any]]:
    av = import_av()
    with ExitStack() as stack:
        try:
            file = stack.enter_context(path.open("rb"))  # or a name with ":" would be a protocol
        except OSError as error:
            raise RequestError(f"Cannot read {path}: {error.strerror}.", "Check it.") from error
        try:
            opened = av.open(file, container_options=_SAFE, metadata_errors="replace")
            container = stack.enter_context(opened)
        except (av.FFmpegError, OSError) as error:
            refuse_failed_download(path)
            raise RequestError(
                f"{path} is not a video, or is damaged.",
                "Copy it again. An MP4 file that was cut off often has no index, and so no frames.",
            ) from error
        stream = container.streams.best("video")
        if stream is None or stream.codec_context is None:
            raise RequestError(f"{path} holds no video that can be decoded.", "Save it as H.264.")
        yield container, stream


def comment_of(path: Path) -> str | None:
    with _opened(path) as (container, _):
        return {key.lower(): text for key, text in container.metadata.items()}.get("comment")


class VideoWriter(ExitStack):
    """Writes pictures as a video, without sound. After an error it has the frames so far."""

    def __init__(self, path: Path, comment: str) -> None:
        super().__init__()
        self._path, self._comment = path, comment
        self._stream: Any = None
        self._last = -1

    def add(self, picture: Image.Image, display: Display) -> None:
        if self._stream is None:
            self._start(picture, display)
        frame = import_av().VideoFrame.from_image(picture)
        frame.time_base = self._stream.codec_context.time_base
        # An encoder takes no time twice, and cameras do repeat them.
        ticks = round((display.seconds - self._first) / frame.time_base)
        frame.pts = self._last = max(ticks, self._last + 1)
        self._container.mux(self._stream.encode(frame))

    def _start(self, picture: Image.Image, display: Display) -> None:
        suffix = self._path.suffix.lower()
        unfinished = self.enter_context(scratch_folder(self._path)) / f"video{suffix}"
        self._container = import_av().open(str(unfinished), "w")
        self._container.metadata["comment"] = self._comment
        rate = display.rate.limit_denominator(1001)
        self._stream = stream = self._container.add_stream(WRITTEN[suffix], rate)
        stream.width, stream.height = (side + side % 2 for side in picture.size)
        stream.pix_fmt = "yuv420p"  # which every player takes, and which needs even sides
        # AVI has a slot for each tick. The others can keep a frame rate that varies.
        stream.codec_context.time_base = 1 / rate if suffix == ".avi" else Fraction(1, 90_000)
        stream.codec_context.sample_aspect_ratio = display.pixel_aspect
        stream.options = {"crf": "20", "preset": "veryfast", "deadline": "realtime"}
        self._first = display.seconds
        self.callback(self._finish, unfinished)

    def _finish(self, unfinished: Path) -> None:
        with self._container:
            self._container.mux(self._stream.encode())
        unfinished.replace(self._path)
