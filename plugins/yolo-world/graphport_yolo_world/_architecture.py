"""A YOLO-World network as plain numbers, and inferring those from a checkpoint's shapes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count
from typing import Literal

from graphport.plugin import RequestError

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


_BACKBONE, _HEAD = "backbone.image_model.", "bbox_head.head_module."
# The neck's block of each level. Level 1 has a second one like it.
_BLOCKS = ("neck.top_down_layers.1.", "neck.top_down_layers.0.", "neck.bottom_up_layers.1.")

IMAGE_PROMPTS = (
    "is an image-prompt model, whose prompts come from a CLIP vision tower. That is not supported.",
    "Compute the prompts' features with upstream's code, and give them with --text-embeddings "
    "to the v2 checkpoint that it was made from.",
)
MATRIX_NECK = (
    "has the matrix form of the reparameterized neck, which upstream itself cannot run.",
    "Convert the original checkpoint with --texts, which folds them in, or reparameterize it "
    "with --conv-neck.",
)


def infer_architecture(shapes: Mapping[str, tuple[int, ...]], name: str) -> Architecture:
    for part, (cause, fix) in (
        ("image_prompt_encoder.", IMAGE_PROMPTS),
        (".guide_weight", MATRIX_NECK),
    ):
        if any(part in key for key in shapes):
            raise RequestError(f"{name} {cause}", fix)
    try:
        return _infer(shapes)
    except LookupError as error:
        lack = f"it has no {error}" if isinstance(error, KeyError) else "a tensor lacks an axis"
        raise RequestError(
            f"{name} is not a whole YOLO-World checkpoint: {lack}.",
            "Give the file that training or upstream's download wrote.",
        ) from error


def _infer(shapes: Mapping[str, tuple[int, ...]]) -> Architecture:
    def width(unit: str) -> int:
        return shapes[f"{unit}.conv.weight"][0]

    def depth(block: str) -> int:
        return next(n for n in count() if f"{block}blocks.{n}.conv1.conv.weight" not in shapes)

    def attention_width(block: str) -> int:
        if f"{block}attn_block.embed_conv.conv.weight" in shapes:
            return width(f"{block}attn_block.embed_conv")
        return width(f"{block}attn_block.project_conv")

    attention, contrast = f"{_BLOCKS[0]}attn_block.", f"{_HEAD}cls_contrasts.0."
    guided = _BLOCKS if f"{attention}bias" in shapes else ()
    folded_neck = f"{attention}guide_convs.0.weight" in shapes
    folded_head = f"{contrast}conv.weight" in shapes
    normed_head = f"{contrast}norm.weight" in shapes
    pooling = masks = None
    if "neck.text_enhancer.proj.weight" in shapes:
        pooling = Pooling(
            width("neck.text_enhancer.projections.0"), scaled="neck.text_enhancer.scale" in shapes
        )
    if f"{_HEAD}seg_preds.0.2.weight" in shapes:
        masks = MaskHead(
            width(f"{_HEAD}proto_pred.conv3"),
            width(f"{_HEAD}seg_preds.0.0"),
            width(f"{_HEAD}proto_pred.conv1"),
        )
    prompts = shapes[f"{contrast}conv.weight"] if folded_head else shapes.get("embeddings", (0,))
    stages = [f"{_BACKBONE}stage{number}" for number in range(1, 5)]
    return Architecture(
        widths=(width(f"{_BACKBONE}stem"), *(width(f"{stage}.0") for stage in stages)),
        depths=tuple(depth(f"{stage}.1.") for stage in stages),
        neck_widths=tuple(width(f"{block}final_conv") for block in _BLOCKS),
        neck_depth=depth(_BLOCKS[0]),
        block="folded" if folded_neck else "attention" if guided else "efficient",
        attention_widths=tuple(map(attention_width, guided)),
        attention_heads=tuple(shapes[f"{block}attn_block.bias"][0] for block in guided),
        attention_scaled=f"{attention}scale" in shapes,
        pooling=pooling,
        contrast="folded" if folded_head else "bn" if normed_head else "l2",
        text_width=shapes[f"{_HEAD}cls_preds.0.2.weight"][0],
        box_hidden=width(f"{_HEAD}reg_preds.0.0"),
        class_hidden=width(f"{_HEAD}cls_preds.0.0"),
        bins=shapes[f"{_HEAD}reg_preds.0.2.weight"][0] // 4,
        masks=masks,
        own_prompts=prompts[0],
        adapter="adapter.0.weight" in shapes and not folded_head,
    )
