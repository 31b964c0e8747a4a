"""Drawing results, and the folder that the pictures go into."""

from __future__ import annotations

import colorsys
import io
from collections.abc import Mapping
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont
from PIL.PngImagePlugin import PngInfo

from graphport.plugin import RequestError
from graphport_vision._description import Array
from graphport_vision._images import open_picture
from graphport_vision._video import WRITTEN, VideoWriter, comment_of, is_video

# Only a picture with this comment may be replaced.
_MARK = "drawn by graphport"


def colour_of(label: int) -> tuple[int, int, int]:
    """Light colours, far apart for neighbouring labels."""
    red, green, blue = colorsys.hsv_to_rgb((0.33 + label * 0.618) % 1, 0.7, 1)
    return int(red * 255), int(green * 255), int(blue * 255)


def as_jpeg(picture: Image.Image) -> bytes:
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=70)
    return file.getvalue()


class Pen:
    """Draws lines and captions in proportion to the picture."""

    def __init__(self, picture: Image.Image) -> None:
        self.draw = ImageDraw.Draw(picture)
        self.width = max(1, round(max(picture.size) / 500))
        self.line_height = max(12, round(max(picture.size) / 60))
        self._font = ImageFont.load_default(self.line_height - 2)
        self._right = picture.width

    def caption(self, x: float, y: float, text: str, colour: tuple[int, int, int]) -> None:
        """Black text on a coloured strip, moved to stay inside the picture."""
        text = " ".join(text.split())
        length = self.draw.textlength(text, self._font) + 4
        x, y = max(0, min(x, self._right - length)), max(0, y)
        self.draw.rectangle((x, y, x + length, y + self.line_height), fill=colour)
        self.draw.text((x + 2, y), text, fill="black", font=self._font)

    def outline(self, points: Array, text: str, colour: tuple[int, int, int]) -> None:
        """A polygon [N, 2], with a caption at its highest point."""
        self.draw.line([*points.ravel().tolist(), *points[0].tolist()], colour, self.width)
        x, y = points[points[:, 1].argmin()].tolist()
        self.caption(x, y - self.line_height, text, colour)


class PictureFolder:
    """Gives each input image or video a place of its own, which is never that of an input."""

    def __init__(self, folder: Path, images: Mapping[Path, Path]) -> None:
        inputs, asked = {path.resolve() for path in images}, folder
        if is_video(folder):
            if folder.suffix.lower() not in WRITTEN or [*map(is_video, images)] != [True]:
                kinds = ", ".join(WRITTEN)
                fix = f"Name a folder. The results of one video can also go to a file: {kinds}."
                raise RequestError(f"--draw cannot write these inputs to {folder}.", fix)
            folder, images = folder.parent, dict.fromkeys(images, Path(folder.name))
        elif folder.exists() and not folder.is_dir():
            raise RequestError(f"--draw {folder} is a file.", "Name a folder.")
        self._places: dict[Path, Path] = {}
        taken: set[str] = set()
        for path, name in images.items():
            suffixes = tuple(WRITTEN) if is_video(path) else (".png", ".jpg", ".jpeg")
            if name.suffix.lower() not in suffixes:
                name = name.with_name(name.name + suffixes[0])
            place, count = folder / name, 1
            while str(place).casefold() in taken:
                count += 1
                place = folder / name.with_stem(f"{name.stem}-{count}")
            if place.resolve() in inputs:
                raise RequestError(
                    f"--draw {asked} would write over the input {place}.",
                    "Name a folder outside the inputs.",
                )
            if place.exists() and place.stat().st_size and not _was_drawn(place):
                raise RequestError(
                    f"--draw {asked} would write over {place}.", "Name a new folder."
                )
            taken.add(str(place).casefold())
            self._places[path] = place

    def save(self, path: Path, picture: Image.Image) -> None:
        self._places[path].parent.mkdir(parents=True, exist_ok=True)
        text = PngInfo()
        text.add_text("comment", _MARK)
        picture.save(self._places[path], quality=92, comment=_MARK, pnginfo=text)

    def video(self, path: Path) -> VideoWriter:
        return VideoWriter(self._places[path], _MARK)


def _was_drawn(path: Path) -> bool:
    try:
        if is_video(path):
            return comment_of(path) == _MARK
        return open_picture(path)[0].info.get("comment") in (_MARK, _MARK.encode())
    except RequestError:
        return False
