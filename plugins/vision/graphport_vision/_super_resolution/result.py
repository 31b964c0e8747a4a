from __future__ import annotations

import base64
import io
from dataclasses import dataclass
from typing import Any

from graphport_vision._image_model import Array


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
