"""An upscaler as data, what its source shows for verification, and its result."""

from __future__ import annotations

import base64
import io
from dataclasses import dataclass
from typing import Any

from pydantic import NonNegativeInt, PositiveInt

from graphport_vision._description import Array, ImageModel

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


@dataclass(frozen=True, eq=False)
class Upscaled:
    """The larger version of one image."""

    #: BGR, uint8 [height, width, 3].
    image: Array
    scale: int

    def to_json(self) -> dict[str, Any]:
        """The image is given as a PNG file, in base64."""
        from PIL import Image  # not at the top, since every command imports this package

        file = io.BytesIO()
        Image.fromarray(self.image[..., ::-1]).save(file, "PNG")
        return {
            "scale": self.scale,
            "size": list(self.image.shape[:2]),
            "png": base64.b64encode(file.getvalue()).decode(),
        }

    def lines(self) -> list[str]:
        height, width = self.image.shape[:2]
        return [f"{height // self.scale}x{width // self.scale} upscaled to {height}x{width}"]
