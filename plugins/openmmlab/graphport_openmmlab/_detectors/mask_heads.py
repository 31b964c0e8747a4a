"""One-stage heads whose candidates carry the coefficients of their masks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from graphport_openmmlab._detectors.heads import describe_dense, describe_mmyolo
from graphport_openmmlab._detectors.registry import HeadParts, register_head
from graphport_openmmlab._detectors.settings import unsupported
from graphport_openmmlab._parts import require_known
from graphport_torch.tensors import grouped, positions
from graphport_vision import MaskDecoding

# Pixel coordinates are divided by this, to be about as large as the other prototypes.
_SPAN = 256
_RTMDET_REACH = 8


def _with_masks(
    boxes: HeadParts,
    masks: MaskDecoding,
    coefficients: Callable[[Any], Sequence[Tensor]],
    prototypes: Callable[[Tensor], Tensor],
) -> HeadParts:
    """The head's last two outputs are each level's coefficients, and the prototypes."""
    levels = tuple(
        level.model_copy(update={"mask_coefficients": f"mask_map_{level.stride}"})
        for level in boxes.decoding.levels
    )

    def arrange(outputs: Any) -> list[Tensor]:
        by_level = zip(*outputs[:-2], coefficients(outputs), strict=True)
        return [*(each for level in by_level for each in level), prototypes(outputs[-1])]

    decoding = boxes.decoding.model_copy(update={"levels": levels, "masks": masks})
    return HeadParts(decoding, boxes.selection, arrange)


def _places(maps: Tensor, stride: int, offset: float) -> Tensor:
    """[2, H, W]: the x and y of each cell, in pixels."""
    rows, columns = ((positions(maps, axis).float() + offset) * stride for axis in (2, 3))
    return torch.stack([columns + 0 * rows[:, None], rows[:, None] + 0 * columns])


def _dynamic_convolutions(
    boxes: HeadParts, owner: Any, reach: int, stride: int, **rule: Any
) -> HeadParts:
    """The first layer also sees each pixel's distance from the candidate's cell.

    That is linear, so the cell's part goes into the biases, and the pixel's into two prototypes.
    """
    layers = [w // b for w, b in zip(owner.weight_nums, owner.bias_nums, strict=True)]
    weights, width, biases = owner.weight_nums[0], owner.bias_nums[0], sum(owner.weight_nums)

    def folded(kernels: Tensor, level: Any) -> Tensor:
        first = grouped(kernels[:, :weights], layers[0])
        slopes = first[:, :, :2] / (level.stride * reach)
        cells = _places(kernels, level.stride, level.priors[0][0] / level.stride)
        parts = [
            torch.cat([slopes * -_SPAN, first[:, :, 2:]], 2).flatten(1, 2),
            kernels[:, weights:biases],
            kernels[:, biases : biases + width] + (slopes * cells).sum(2),
            kernels[:, biases + width :],
        ]
        return torch.cat(parts, 1)

    def with_places(features: Tensor) -> Tensor:
        places = _places(features, stride, owner.prior_generator.offset) / _SPAN
        return torch.cat([places + 0 * features[:, :1], features], 1)

    masks = MaskDecoding(coefficients=biases + sum(owner.bias_nums), layers=tuple(layers), **rule)
    return _with_masks(
        boxes,
        masks,
        lambda outputs: list(map(folded, outputs[-2], boxes.decoding.levels)),
        with_places,
    )


@register_head("mmdet.models.dense_heads.rtmdet_ins_head.RTMDetInsHead")
def _rtmdet(head: Any, outputs: Any) -> HeadParts:
    boxes = describe_dense(head, outputs[:2])
    stride, threshold = boxes.decoding.levels[0].stride, head.test_cfg.mask_thr_binary
    return _dynamic_convolutions(
        boxes, head, _RTMDET_REACH, stride, kind="logits", threshold=threshold
    )


@register_head("mmdet.models.dense_heads.condinst_head.CondInstBboxHead")
def _condinst(head: Any, outputs: Any) -> HeadParts:
    return describe_dense(head, outputs[:3])


def with_mask_head(boxes: HeadParts, head: Any) -> HeadParts:
    """CondInst's masks, which have a head of their own."""
    for method in ("forward_single", "predict_by_feat", "_predict_by_feat_single"):
        require_known(head, method, ["CondInstMaskHead"])
    if (head.mask_feat_stride, head.mask_out_stride) != (8, 4):
        raise unsupported("mask stride", "features at a stride of 8, and masks at 4")
    rule = {"kind": "aligned", "threshold": head.test_cfg.mask_thr}
    return _dynamic_convolutions(boxes, head, head.size_of_interest, 8, **rule)


@register_head("mmyolo.models.dense_heads.yolov5_ins_head.YOLOv5InsHead")
def _yolov5(head: Any, outputs: Any) -> HeadParts:
    count, settings = head.head_module.mask_channels, head.test_cfg
    masks = MaskDecoding(
        coefficients=count,
        threshold=settings.mask_thr_binary,
        kind="cropped" if settings.get("fast_test") else "cropped-binary",
    )

    def times_objectness(outputs: Any) -> list[Tensor]:
        return [
            (grouped(coefficients, count) * grouped(factors, 1).sigmoid()).flatten(1, 2)
            for factors, coefficients in zip(outputs[2], outputs[3], strict=True)
        ]

    return _with_masks(describe_mmyolo(head, outputs[:3]), masks, times_objectness, lambda x: x)
