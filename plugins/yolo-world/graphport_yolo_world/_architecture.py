"""A YOLO-World network as plain numbers, which a config or a checkpoint's shapes give."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

STRIDES = (8, 16, 32)
# By the stem's width.
_SIZES = {16: "N", 32: "S", 48: "M", 64: "L", 80: "X", 96: "XL"}


@dataclass(frozen=True)
class Pooling:
    """The image-pooling attention of v1."""

    width: int
    heads: int = 8
    cells: int = 3
    scaled: bool = False


@dataclass(frozen=True)
class MaskHead:
    coefficients: int
    hidden: int
    prototype_hidden: int


@dataclass(frozen=True, kw_only=True)
class Architecture:
    #: Of the stem and the four stages.
    widths: tuple[int, ...]
    depths: tuple[int, ...]
    #: This and the attention's widths and heads go by level.
    neck_widths: tuple[int, ...]
    neck_depth: int
    #: "folded", here and in the head, is what upstream calls reparameterized.
    block: Literal["attention", "efficient", "folded"]
    attention_widths: tuple[int, ...] = ()
    attention_heads: tuple[int, ...] = ()
    attention_scaled: bool = False
    efficient_silu: bool = False
    pooling: Pooling | None = None
    contrast: Literal["l2", "bn", "folded"]
    text_width: int
    box_hidden: int
    class_hidden: int
    bins: int
    masks: MaskHead | None = None
    #: How many prompts the weights hold, folded or as embeddings. 0 if the model takes texts.
    own_prompts: int = 0
    adapter: bool = False

    @property
    def size(self) -> str:
        return _SIZES.get(self.widths[0], f"{self.widths[0] / 64:g} wide")

    @property
    def variant(self) -> str:
        traits = {
            "efficient neck": self.block == "efficient",
            "reparameterized": self.contrast == "folded",
            "segmentation": self.masks,
            f"texts of width {self.text_width}": self.text_width != 512,
        }
        generation = "v1" if self.contrast == "l2" else "v2"
        return ", ".join([f"{generation}-{self.size}", *(t for t, has in traits.items() if has)])
