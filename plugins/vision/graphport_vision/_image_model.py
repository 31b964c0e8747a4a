"""What the descriptions of all image models share. It is data, and is stored in the bundle."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeAlias

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from graphport_vision._options import Form, SizeText

if TYPE_CHECKING:
    from numpy.typing import NDArray

Array: TypeAlias = "NDArray[Any]"
_Byte = Annotated[int, Field(ge=0, le=255)]
_Divisor = Annotated[float, Field(gt=0)]


class Data(BaseModel):
    # A key that is not understood could be a step that would then be dropped.
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json")


class Preprocess(Data):
    """From an image to the network's input: resize, crop or pad, order colours, normalise."""

    #: Height and width of the input.
    size: tuple[PositiveInt, PositiveInt]
    #: fit: the largest size that lies inside, sides rounded to the nearest pixel.
    #: fit-truncated: the same with the free side rounded down; the heights' ratio undoes both axes.
    #: cover: the smallest size that covers; the free side is rounded down if the input is square.
    #: stretch: the size itself, whatever the image's shape.
    resize: Literal["fit", "fit-truncated", "cover", "stretch"]
    #: The image is resized for ``size`` divided by this, and then cropped.
    crop_fraction: _Divisor = 1.0
    #: The two libraries give different pixels: Pillow smooths when it shrinks.
    library: Literal["opencv", "pillow"] = "opencv"
    interpolation: Literal["nearest", "bilinear", "bicubic", "area", "lanczos"] = "bilinear"
    #: Where the image lies when it is padded or cropped.
    placement: Literal["top-left", "center"] = "top-left"
    #: The remaining values are in this order, on the scale from 0 to 255.
    color_order: Literal["RGB", "BGR"]
    pad_value: tuple[_Byte, _Byte, _Byte] = (0, 0, 0)
    mean: tuple[float, float, float]
    std: tuple[_Divisor, _Divisor, _Divisor]


class SizeRule(Data):
    """The input sizes that a network can take."""

    smallest: PositiveInt = 32
    multiple: PositiveInt = 1
    #: It takes the size that it was trained at, and no other.
    fixed: bool = False


class ImageModel(Data):
    preprocess: Preprocess
    size_rule: SizeRule = Field(default_factory=SizeRule)
    #: The sizes that the graph takes. None stands for the pre-processing's own.
    size: SizeText | None = None
    outputs: Form = "final"
    embed_preprocess: bool = False
