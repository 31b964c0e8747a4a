"""The head: a class map, a box map and, with masks, a coefficient map for each level."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from graphport_yolo_world._architecture import Architecture, MaskHead
from graphport_yolo_world._network.layers import NORM_EPSILON, Unit, doubled


class Contrast(nn.Module):
    """A logit for each text, from each pixel's embedding."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.kind, width = architecture.contrast, architecture.text_width
        if self.kind != "l2":
            self.norm = nn.BatchNorm2d(width, eps=NORM_EPSILON)
        if self.kind == "folded":
            self.conv = nn.Conv2d(width, architecture.own_prompts, 1)
        else:
            self.bias = nn.Parameter(torch.zeros(()))
            self.logit_scale = nn.Parameter(torch.zeros(()))

    def forward(self, embedding: Tensor, texts: Tensor) -> Tensor:
        pixels = normalize(embedding, dim=1) if self.kind == "l2" else self.norm(embedding)
        if self.kind == "folded":
            logits: Tensor = self.conv(pixels)
            return logits
        products = torch.einsum("bdyx,bkd->bkyx", pixels, normalize(texts, dim=2))
        return products * self.logit_scale.exp() + self.bias


class _Prototypes(nn.Module):
    def __init__(self, inputs: int, masks: MaskHead) -> None:
        super().__init__()
        self.conv1 = Unit(inputs, masks.prototype_hidden, 3)
        self.conv2 = Unit(masks.prototype_hidden, masks.prototype_hidden, 3)
        self.conv3 = Unit(masks.prototype_hidden, masks.coefficients, 1)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.conv3(self.conv2(doubled(self.conv1(x))))
        return result


class Head(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        levels, masks = architecture.neck_widths, architecture.masks

        def branches(hidden: int, outputs: int) -> nn.ModuleList:
            return nn.ModuleList(
                nn.Sequential(
                    Unit(width, hidden, 3), Unit(hidden, hidden, 3), nn.Conv2d(hidden, outputs, 1)
                )
                for width in levels
            )

        self.cls_preds = branches(architecture.class_hidden, architecture.text_width)
        self.reg_preds = branches(architecture.box_hidden, 4 * architecture.bins)
        self.cls_contrasts = nn.ModuleList(Contrast(architecture) for _ in levels)
        self.seg_preds = branches(masks.hidden, masks.coefficients) if masks else None
        self.proto_pred = _Prototypes(levels[0], masks) if masks else None

    def forward(self, levels: Sequence[Tensor], texts: Tensor | None) -> tuple[Tensor, ...]:
        maps = []
        for level, x in enumerate(levels):
            maps.append(self.cls_contrasts[level](self.cls_preds[level](x), texts))
            maps.append(self.reg_preds[level](x))
            if self.seg_preds is not None:
                maps.append(self.seg_preds[level](x))
        if self.proto_pred is not None:
            maps.append(self.proto_pred(levels[0]))
        return tuple(maps)
