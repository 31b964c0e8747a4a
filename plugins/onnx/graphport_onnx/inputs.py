"""What every task needs to shape and to find its inputs: ``--size``, ``--images`` and axes."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import PlainSerializer, PlainValidator

from graphport.plugin import Axis, Extent, Options, Request, is_litter, note, option

__all__ = [
    "InputOptions",
    "Side",
    "Size",
    "SizeOptions",
    "SizeText",
    "batch_axis",
    "files_below",
    "to_verify",
]

_SIDES = r"([0-9]+)(?:[x\N{MULTIPLICATION SIGN}]([0-9]+))?"
_LARGEST_SIDE = 16384

# The upper end of a range is tried up to here, which keeps verification within a laptop's memory.
_LARGEST_TRIED = 2048

_VERIFIED_OF_A_CALIBRATION_SET = 8


@dataclass(frozen=True)
class Size:
    """The heights and widths that a model's input may have."""

    height: Extent
    width: Extent

    @classmethod
    def parse(cls, value: object) -> Size:
        """Read a size, or raise ``ValueError``.

        Args:
            value: ``640``, ``480x640``, ``320x320..1280x1280``, ``dynamic`` or ``(480, 640)``.
        """
        if isinstance(value, Size):
            return value
        text = "x".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
        text = re.sub(r"\s*([x.])\s*", r"\1", text.strip().lower())
        if text == "dynamic":
            return cls(Extent.parse(text), Extent.parse(text))
        match = re.fullmatch(rf"{_SIDES}(?:\.\.{_SIDES})?", text)
        if not match:
            raise ValueError("give 640, 480x640, a range such as 320x320..1280x1280, or 'dynamic'")
        low = match[1], match[2] or match[1]
        high = (match[3], match[4] or match[3]) if match[3] else low
        if not all(1 <= int(side) <= _LARGEST_SIDE for side in (*low, *high)):
            raise ValueError(f"a side is from 1 to {_LARGEST_SIDE} pixels")
        return cls(*(Extent.parse(f"{a}..{b}") for a, b in zip(low, high, strict=True)))

    @property
    def fixed(self) -> bool:
        return self.height.fixed and self.width.fixed

    def __str__(self) -> str:
        if self.height.high is None:
            return "dynamic"
        low = f"{self.height.low}x{self.width.low}"
        return low if self.fixed else f"{low}..{self.height.high}x{self.width.high}"


SizeText = Annotated[
    Size, PlainValidator(Size.parse), PlainSerializer(lambda value: str(value), return_type=str)
]


class SizeOptions(Options):
    """Owns ``--size`` for conversions. A task that reads it lists this class."""

    topic, everyday = "inputs", ("size",)
    commands = ("convert", "dataset")

    size: SizeText | None = option(
        None,
        "Input height x width: 640, 480x640, 320x320..1280x1280 or dynamic. Default: the model's.",
        metavar="HxW",
    )


def batch_axis(batch: Extent) -> Axis:
    """The batch axis of a plan.

    Args:
        batch: The batch sizes that the graph must take.
    """
    traced = batch.clamp(2)  # exporters take a length of 1 for a constant
    other = batch.clamp(traced + 1)
    return Axis(extent=batch, traced=traced, others=(other if other != traced else batch.low,))


@dataclass(frozen=True)
class Side:
    """The height or the width of an input: the lengths that it takes, and those to verify at."""

    #: The lengths that were asked for, and the one that the model was made for.
    extent: Extent
    own: int
    #: The network takes the multiples of ``multiple``, from ``smallest`` up.
    smallest: int
    multiple: int

    def takes(self, length: int) -> bool:
        """Whether the graph takes a side of that length.

        Args:
            length: In pixels.
        """
        allowed = length >= self.smallest and length % self.multiple == 0
        return allowed and length == self.extent.clamp(length)

    @property
    def usual(self) -> int:
        return self.extent.clamp(self.own)

    @property
    def ends(self) -> tuple[int, int]:
        """A short and a long length: the ends of a range, or well apart from the usual one."""
        if self.extent.high is None:
            return self.near(self.usual * 0.55), self.near(self.usual * 1.15)
        longest = max(self.usual, self.near(_LARGEST_TRIED))
        return self.extent.low, min(self.extent.high, longest)

    @property
    def between(self) -> int:
        return self.near(0.6 * self.ends[0] + 0.4 * self.ends[1])

    @property
    def axis(self) -> Axis:
        others = tuple(end for end in dict.fromkeys(self.ends) if end != self.usual)
        return Axis(
            extent=self.extent,
            traced=self.usual,
            others=others or (self.usual + self.multiple,),
        )

    def near(self, length: float) -> int:
        """An odd multiple, since a graph that is wrong off the stride is right at round sizes.

        Args:
            length: What it should be close to, as far as the graph takes that.
        """
        odd = (int(length / self.multiple) | 1) * self.multiple
        return self.extent.clamp(max(odd, self.smallest))


class InputOptions(Options):
    """Owns ``--images`` and ``--annotations`` for conversions."""

    topic, everyday = "inputs", ("images",)
    commands = ("convert", "dataset", "compare")
    names_inputs = True

    images: tuple[Path, ...] = option(
        (),
        "Your own images, to verify and calibrate with: a folder, a list file or a COCO file.",
        metavar="PATH",
    )
    annotations: Path | None = option(
        None,
        "Their labels, to measure the loss of accuracy: COCO JSON, YOLO's data.yaml, a table, "
        "or a folder of labels or classes.",
        metavar="PATH",
    )


def to_verify(paths: Sequence[Path], request: Request) -> Sequence[Path]:
    """The user's inputs that become cases. Those given for calibration may be thousands.

    Args:
        paths: All that the user named.
        request: The options of the conversion.
    """
    reduced = request.given.get("precision", "fp32") != "fp32"
    return paths[:_VERIFIED_OF_A_CALIBRATION_SET] if reduced else paths


def files_below(folder: Path) -> list[Path]:
    """The files in a folder and its subfolders, sorted, without hidden ones.

    Args:
        folder: Where to start. Links to folders are followed, but not in circles.
    """
    return sorted(_walk(folder, frozenset()))


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    if (real := folder.resolve()) in above:
        return
    try:
        entries = list(os.scandir(folder))
    except OSError as error:
        note(f"Left out {folder}: {error.strerror}.")
        return
    for entry in entries:
        path = folder / entry.name
        if entry.name.startswith(".") or is_litter(path):
            continue
        if entry.is_symlink() and not path.exists():
            note(f"Left out {path}, a link that leads nowhere.")
        elif entry.is_dir():
            yield from _walk(path, above | {real})
        elif entry.is_file():
            yield path
