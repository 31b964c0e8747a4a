"""YOLO-World as it is trained, without its text tower. It serves as the reference.

Children are named as the checkpoints' keys name them.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from graphport_yolo_world._architecture import Architecture, MaskHead, Pooling

_NORM_EPSILON = 1e-3


class _Unit(nn.Module):
    def __init__(
        self, inputs: int, outputs: int, kernel: int, stride: int = 1, *, silu: bool = True
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
        self.bn = nn.BatchNorm2d(outputs, eps=_NORM_EPSILON)
        self.activation = nn.SiLU() if silu else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.activation(self.bn(self.conv(x)))
        return result


class _Bottleneck(nn.Module):
    def __init__(self, width: int, residual: bool) -> None:
        super().__init__()
        self.conv1, self.conv2 = _Unit(width, width, 3), _Unit(width, width, 3)
        self.residual = residual

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.conv2(self.conv1(x))
        return result + x if self.residual else result


class _SplitBlock(nn.Module):
    """With a ``guide`` it is the neck's form: one more branch, and no residual connections."""

    def __init__(
        self, inputs: int, outputs: int, depth: int, guide: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.half_width = half = outputs // 2
        self.main_conv = _Unit(inputs, 2 * half, 1)
        self.final_conv = _Unit((depth + 2 + (guide is not None)) * half, outputs, 1)
        self.blocks = nn.ModuleList(_Bottleneck(half, guide is None) for _ in range(depth))
        self.attn_block = guide

    def forward(self, x: Tensor, texts: Tensor | None = None) -> Tensor:
        branches = list(torch.split(self.main_conv(x), [self.half_width] * 2, 1))
        for block in self.blocks:
            branches.append(block(branches[-1]))
        if self.attn_block is not None:
            branches.append(self.attn_block(branches[-1], texts))
        result: Tensor = self.final_conv(torch.cat(branches, 1))
        return result


def _doubled(x: Tensor) -> Tensor:
    result: Tensor = nn.functional.interpolate(x, scale_factor=2.0, mode="nearest")
    return result


class _PoolingPyramid(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1 = _Unit(width, width // 2, 1)
        self.conv2 = _Unit(width // 2 * 4, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        maps = [self.conv1(x)]
        for _ in range(3):
            maps.append(nn.functional.max_pool2d(maps[-1], 5, 1, 2))
        result: Tensor = self.conv2(torch.cat(maps, 1))
        return result


class Backbone(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.stem = _Unit(3, architecture.widths[0], 3, 2)
        self.stage1, self.stage2, self.stage3, self.stage4 = (
            nn.Sequential(_Unit(before, width, 3, 2), _SplitBlock(width, width, depth))
            for (before, width), depth in zip(
                pairwise(architecture.widths), architecture.depths, strict=True
            )
        )
        self.stage4.append(_PoolingPyramid(architecture.widths[-1]))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        fine = self.stage2(self.stage1(self.stem(images)))
        middle = self.stage3(fine)
        return fine, middle, self.stage4(middle)


class TextAttention(nn.Module):
    """Weighs each head's channels, pixel by pixel, by how well the best text fits there."""

    def __init__(self, architecture: Architecture, level: int) -> None:
        super().__init__()
        width = architecture.neck_widths[level] // 2
        inner, self.heads = (
            architecture.attention_widths[level],
            architecture.attention_heads[level],
        )
        self.head_width = inner // self.heads
        self.folded = architecture.block == "folded"
        self.bias = nn.Parameter(torch.zeros(self.heads))
        scaled = architecture.attention_scaled
        self.scale = nn.Parameter(torch.ones(1, self.heads, 1, 1)) if scaled else None
        self.embed_conv = nn.Identity() if inner == width else _Unit(width, inner, 1, silu=False)
        if self.folded:
            self.guide_convs = nn.ModuleList(
                nn.Conv2d(self.head_width, architecture.own_prompts, 1, bias=False)
                for _ in range(self.heads)
            )
        else:
            self.guide_fc = nn.Linear(architecture.text_width, inner)
        self.project_conv = _Unit(width, width, 3, silu=False)

    def guides(self, texts: Tensor | None) -> Tensor:
        """[B or 1, texts, heads, head width]."""
        if self.folded:
            weights = [conv.get_parameter("weight").flatten(1) for conv in self.guide_convs]
            return torch.stack(weights, 1)[None]
        guides: Tensor = self.guide_fc(texts).unflatten(2, (self.heads, -1))
        return guides

    def forward(self, x: Tensor, texts: Tensor | None) -> Tensor:
        pixels = self.embed_conv(x).unflatten(1, (self.heads, -1))
        fits = torch.einsum("bkhe,bheyx->bhkyx", self.guides(texts), pixels)
        gate: Tensor = (fits.amax(2) / self.head_width**0.5 + self.bias[:, None, None]).sigmoid()
        if self.scale is not None:
            gate = gate * self.scale
        projected: Tensor = self.project_conv(x)
        return projected * gate.repeat_interleave(projected.shape[1] // self.heads, 1)


class _Projection(nn.Module):
    """The efficient neck's branch, which ignores the texts."""

    def __init__(self, width: int, silu: bool) -> None:
        super().__init__()
        self.project_conv = _Unit(width, width, 3, silu=silu)

    def forward(self, x: Tensor, texts: Tensor | None) -> Tensor:
        projected: Tensor = self.project_conv(x)
        return projected


class TextEnhancer(nn.Module):
    """v1: the texts attend to a few cells pooled from each level."""

    def __init__(self, pooling: Pooling, levels: Sequence[int], text_width: int) -> None:
        super().__init__()
        width, self.heads = pooling.width, pooling.heads
        self.head_width = width // self.heads
        self.scale = nn.Parameter(torch.zeros(1)) if pooling.scaled else None
        self.projections = nn.ModuleList(nn.Sequential() for _ in levels)
        for projection, channels in zip(self.projections, levels, strict=True):
            projection.add_module("conv", nn.Conv2d(channels, width, 1))
        self.query, self.key, self.value = (
            nn.Sequential(nn.LayerNorm(inputs), nn.Linear(inputs, width))
            for inputs in (text_width, width, width)
        )
        self.proj = nn.Linear(width, text_width)
        self.cells = pooling.cells
        self.pool: nn.Module = nn.AdaptiveMaxPool2d(pooling.cells)

    def forward(self, texts: Tensor, maps: Sequence[Tensor]) -> Tensor:
        pooled = [self.pool(project(x)) for project, x in zip(self.projections, maps, strict=True)]
        tokens = torch.cat([cells.flatten(2) for cells in pooled], 2).transpose(1, 2)
        query, key, value = (
            x.reshape(x.shape[0], -1, self.heads, self.head_width).transpose(1, 2)
            for x in (self.query(texts), self.key(tokens), self.value(tokens))
        )
        shares = (query @ key.transpose(2, 3) / self.head_width**0.5).softmax(3)
        change: Tensor = self.proj((shares @ value).transpose(1, 2).flatten(2))
        return texts + (change if self.scale is None else change * self.scale)


class Neck(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        taken, made = architecture.widths[2:], architecture.neck_widths

        def block(inputs: int, level: int) -> _SplitBlock:
            guide = (
                _Projection(made[level] // 2, architecture.efficient_silu)
                if architecture.block == "efficient"
                else TextAttention(architecture, level)
            )
            return _SplitBlock(inputs, made[level], architecture.neck_depth, guide)

        self.top_down_layers = nn.ModuleList(
            [block(taken[2] + taken[1], 1), block(made[1] + taken[0], 0)]
        )
        self.downsample_layers = nn.ModuleList(_Unit(width, width, 3, 2) for width in made[:2])
        self.bottom_up_layers = nn.ModuleList(
            [block(made[0] + made[1], 1), block(made[1] + taken[2], 2)]
        )
        pooling, pooled = architecture.pooling, (*made[:2], taken[2])
        self.text_enhancer = (
            TextEnhancer(pooling, pooled, architecture.text_width) if pooling else None
        )

    def forward(self, maps: Sequence[Tensor], texts: Tensor | None) -> tuple[Tensor, ...]:
        fine, middle, coarse = maps
        middle = self.top_down_layers[0](torch.cat([_doubled(coarse), middle], 1), texts)
        fine = self.top_down_layers[1](torch.cat([_doubled(middle), fine], 1), texts)
        if self.text_enhancer is not None:
            texts = self.text_enhancer(texts, (fine, middle, coarse))
        levels = [fine]
        for shrink, block, lateral in zip(
            self.downsample_layers, self.bottom_up_layers, (middle, coarse), strict=True
        ):
            levels.append(block(torch.cat([shrink(levels[-1]), lateral], 1), texts))
        return tuple(levels)


class Contrast(nn.Module):
    """A logit for each text, from each pixel's embedding."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.kind, width = architecture.contrast, architecture.text_width
        if self.kind != "l2":
            self.norm = nn.BatchNorm2d(width, eps=_NORM_EPSILON)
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
        self.conv1 = _Unit(inputs, masks.prototype_hidden, 3)
        self.conv2 = _Unit(masks.prototype_hidden, masks.prototype_hidden, 3)
        self.conv3 = _Unit(masks.prototype_hidden, masks.coefficients, 1)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.conv3(self.conv2(_doubled(self.conv1(x))))
        return result


class Head(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        levels, masks = architecture.neck_widths, architecture.masks

        def branches(hidden: int, outputs: int) -> nn.ModuleList:
            return nn.ModuleList(
                nn.Sequential(
                    _Unit(width, hidden, 3), _Unit(hidden, hidden, 3), nn.Conv2d(hidden, outputs, 1)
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


class YoloWorld(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.backbone = nn.ModuleDict({"image_model": Backbone(architecture)})
        self.neck = Neck(architecture)
        self.bbox_head = nn.ModuleDict({"head_module": Head(architecture)})
        width = architecture.text_width
        if architecture.own_prompts and architecture.contrast != "folded":
            self.embeddings = nn.Parameter(torch.zeros(architecture.own_prompts, width))
        if architecture.adapter:
            self.adapter = nn.Sequential(
                nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width)
            )

    def adapted(self, texts: Tensor) -> Tensor:
        if not self.architecture.adapter:
            return texts
        return nn.functional.normalize(texts + self.adapter(texts), dim=2)

    def forward(self, images: Tensor, texts: Tensor | None) -> tuple[Tensor, ...]:
        """``texts`` is [B or 1, K, D], or None for a reparameterized model."""
        texts = None if texts is None else self.adapted(texts)
        levels = self.neck(self.backbone["image_model"](images), texts)
        maps: tuple[Tensor, ...] = self.bbox_head["head_module"](levels, texts)
        return maps
