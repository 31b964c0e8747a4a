"""An upscaler as data, and what its source must show for verification."""

from __future__ import annotations

from dataclasses import dataclass

from pydantic import NonNegativeInt, PositiveInt

from graphport_vision._image_model import Array, ImageModel

#: The outputs of the three forms. Stored bundles depend on these names.
UPSCALED, LEVELS, PIXELS = "upscaled", "levels", "pixels"


class Upscaler(ImageModel):
    """The description of a model whose task is "super-resolution".

    Its one output is "upscaled", [B, 3, scale x H, scale x W], normalised as the input is. No image
    is resized, so of ``preprocess`` only the size, the colours and the normalisation apply.
    Its reference is called with a BGR image and a ``Canvas``, to whose size it repeats the last
    row and column, and gives an ``UpscalerTrace``.
    """

    scale: PositiveInt
    #: The metrics leave out so many pixels at each side.
    unscored_border: NonNegativeInt = 0
    #: The metrics are of the luma, as ITU-R BT.601 has it, and not of the three colours.
    scores_luma: bool = False


@dataclass(frozen=True)
class UpscalerTrace:
    """One image's way through the source."""

    input: Array
    #: The network's output.
    upscaled: Array
    #: The source's own answer, padding included: BGR from 0 to 255, [1, 3, height, width].
    levels: Array
