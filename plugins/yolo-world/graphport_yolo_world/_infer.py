"""The architecture that a checkpoint's keys and shapes show."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import count

from graphport.plugin import RequestError
from graphport_yolo_world._architecture import Architecture, MaskHead, Pooling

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
