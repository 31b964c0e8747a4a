"""What the descriptions of all image models share. It is data, and is stored in the bundle."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, TypeAlias

from pydantic import Field, NonNegativeInt, PositiveInt

from graphport.plugin import TensorSpec
from graphport_onnx import Data
from graphport_onnx.inputs import SizeText
from graphport_vision._options import Form, PixelFormat

if TYPE_CHECKING:
    from numpy.typing import NDArray

Array: TypeAlias = "NDArray[Any]"
Interpolation = Literal["nearest", "bilinear", "bicubic", "area", "lanczos"]
_Level = Annotated[float, Field(ge=0, le=255)]
_Divisor = Annotated[float, Field(gt=0)]

# Finer steps would give a runtime many more shapes to prepare for.
_STRIDE = 32

#: In a sample: how many times the usual limits its results may differ by. The core measures it.
LEEWAY = "leeway"


class Varying(Data):
    """An input size that follows the image. It holds wherever the graph takes that size."""

    #: Limits for the image's longer and shorter side, whichever way it lies. None: no resizing.
    limits: tuple[PositiveInt, PositiveInt] | None
    #: Resized sides are rounded to the nearest pixel: halves up, or with this to even.
    halves_to_even: bool = False
    #: Each side is padded by at least ``least_padding``, up to a multiple of this.
    multiple: PositiveInt = 1
    least_padding: NonNegativeInt = 0
    #: nearest: as above. down: both sides are rounded down.
    #: detr: the shorter side to the nearest pixel and the longer one down, and then both down to
    #: the multiple. dpt: the limits are a height and a width, of which the image meets the one that
    #: scales it less, and each side goes to the nearest multiple. These two need no padding.
    rounding: Literal["nearest", "down", "detr", "dpt"] = "nearest"


class Preprocess(Data):
    """From an image to the network's input: resize, crop or pad, order colours, normalise."""

    #: Height and width of the input.
    size: tuple[PositiveInt, PositiveInt]
    varying: Varying | None = None
    #: fit: the largest size that lies inside, sides rounded to the nearest pixel, halves to even.
    #: fit-half-up, fit-down: the same, with the sides rounded that way.
    #: fit-scaled: as fit, but by multiplying with the scale, which can tip a half the other way.
    #: fit-truncated: only the free side rounded down; the heights' ratio undoes both axes.
    #: cover: the smallest size that covers; the free side is rounded down if the input is square.
    #: stretch: the size itself, whatever the image's shape.
    #: crop-first: a central square, ``crop_fraction`` of the shorter side, is stretched.
    resize: Literal[
        "fit",
        "fit-half-up",
        "fit-down",
        "fit-scaled",
        "fit-truncated",
        "cover",
        "stretch",
        "crop-first",
    ]
    #: Without this, "fit" leaves an image that lies inside as it is.
    enlarges: bool = True
    #: The image is resized for ``size`` divided by this, and then cropped.
    crop_fraction: _Divisor = 1.0
    #: The two libraries give different pixels: Pillow smooths when it shrinks.
    library: Literal["opencv", "pillow"] = "opencv"
    interpolation: Interpolation = "bilinear"
    #: The resized pixels are not rounded. With OpenCV, this is PyTorch's bilinear ``interpolate``.
    floats: bool = False
    #: For images that are made smaller, if it is another one.
    shrinking_interpolation: Interpolation | None = None
    #: Where the image lies. With an odd number of pixels to pad, the smaller half comes first
    #: (center) or last (center-up). The start of a central crop is rounded to even.
    #: center-half: as center, but results are moved back by exactly half of the padding.
    #: center-down: as center, but the start of a crop is rounded down.
    placement: Literal["top-left", "center", "center-up", "center-half", "center-down"] = "top-left"
    #: Whether a file's image is first turned upright, as its EXIF orientation says.
    exif_orientation: bool = True
    #: The remaining values are in this order, on the scale from 0 to 255. With "grey" the image
    #: is made grey before it is resized, the input has one channel, and the first values count.
    color_order: Literal["RGB", "BGR", "grey"]
    #: Not whole where the source pads after it has normalised.
    pad_value: tuple[_Level, _Level, _Level] = (0, 0, 0)
    mean: tuple[float, float, float]
    std: tuple[_Divisor, _Divisor, _Divisor]

    @property
    def channels(self) -> int:
        return 1 if self.color_order == "grey" else 3


@dataclass(frozen=True)
class Canvas:
    """What a request changes in a source's own pre-processing. References are told of it."""

    size: tuple[int, int]
    #: Whether this is the size that the source's varying pipeline gives the image by itself.
    own: bool
    #: As in ``Preprocess``, but rounded if the graph takes bytes.
    pad_value: tuple[float, float, float]


class SizeRule(Data):
    """The input sizes that a network can take."""

    smallest: PositiveInt = 32
    multiple: PositiveInt = 1
    #: It takes the size that it was trained at, and no other.
    fixed: bool = False
    #: It takes other sizes, but each graph only the one that it was traced at.
    one_size: bool = False
    #: It takes this height, and no other.
    height: PositiveInt | None = None


class ImageModel(Data):
    """Base of the description of every task on images. A task adds the keys that it needs."""

    #: What a plain PyTorch module must return to be given this task, in order. The axis
    #: "classes" counts the labels. Empty if such a model needs a loader of its own.
    module_outputs: ClassVar[tuple[TensorSpec, ...]] = ()
    #: For a backend that lacks one of these, the default outputs are the raw ones.
    final_operators: ClassVar[frozenset[str]] = frozenset()

    preprocess: Preprocess
    size_rule: SizeRule = Field(default_factory=SizeRule)
    #: The sizes that the graph takes. None: the pre-processing's own, or any if that varies.
    size: SizeText | None = None
    outputs: Form = "final"
    embed_preprocess: bool = False
    #: What the graph takes if it does the normalising.
    pixel_format: PixelFormat = "bytes"
    #: An image is scaled for ``preprocess.size``, and gets the smallest input that holds it.
    pad_to_stride: bool = False

    @property
    def padding_step(self) -> int:
        """With ``pad_to_stride``, each side of the input is a multiple of this."""
        return math.lcm(_STRIDE, self.size_rule.multiple)

    @classmethod
    def for_module(cls, classes: int) -> tuple[dict[str, Any], int]:
        """The task's own keys for a plain module, and the number of its labels.

        Args:
            classes: The length of the axis "classes" in ``module_outputs``, or 0 if none has it.
        """
        return {}, classes


class MapsModel(ImageModel):
    """Base for a task whose graph stops at the network's outputs, which the host finishes."""

    outputs: Form = "raw"


@dataclass(frozen=True)
class MapsTrace:
    """One image's way through a source whose task the host finishes. Arrays have a batch of 1."""

    input: Array
    maps: Mapping[str, Array]
    #: The source's own answer, as the task's result.
    result: Any
    #: Where the network makes choices: the same image's way, had the source made these.
    replay: Callable[[Mapping[str, Array]], MapsTrace] | None = None


def leeway_of(sample: Mapping[str, Array]) -> float:
    """The factor for a task's tolerances. It is above 1 where the source itself rounds badly.

    Args:
        sample: The one that ``compare`` or ``record`` was given.
    """
    return float(sample.get(LEEWAY, 1))


class Labelled:
    """What results with a class for each entry share."""

    labels: Array
    class_names: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def names(self) -> list[str]:
        """The class name of each entry."""
        known = self.class_names
        return [known[n] if n < len(known) else str(n) for n in self.labels.tolist()]
