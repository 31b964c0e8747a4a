"""The neck, where the texts weigh the image's features."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from graphport_yolo_world._architecture import Architecture, Pooling
from graphport_yolo_world._network.layers import SplitBlock, Unit, doubled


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
        self.embed_conv = nn.Identity() if inner == width else Unit(width, inner, 1, silu=False)
        if self.folded:
            self.guide_convs = nn.ModuleList(
                nn.Conv2d(self.head_width, architecture.own_prompts, 1, bias=False)
                for _ in range(self.heads)
            )
        else:
            self.guide_fc = nn.Linear(architecture.text_width, inner)
        self.project_conv = Unit(width, width, 3, silu=False)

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
        self.project_conv = Unit(width, width, 3, silu=silu)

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

        def block(inputs: int, level: int) -> SplitBlock:
            guide = (
                _Projection(made[level] // 2, architecture.efficient_silu)
                if architecture.block == "efficient"
                else TextAttention(architecture, level)
            )
            return SplitBlock(inputs, made[level], architecture.neck_depth, guide)

        self.top_down_layers = nn.ModuleList(
            [block(taken[2] + taken[1], 1), block(made[1] + taken[0], 0)]
        )
        self.downsample_layers = nn.ModuleList(Unit(width, width, 3, 2) for width in made[:2])
        self.bottom_up_layers = nn.ModuleList(
            [block(made[0] + made[1], 1), block(made[1] + taken[2], 2)]
        )
        pooling, pooled = architecture.pooling, (*made[:2], taken[2])
        self.text_enhancer = (
            TextEnhancer(pooling, pooled, architecture.text_width) if pooling else None
        )

    def forward(self, maps: Sequence[Tensor], texts: Tensor | None) -> tuple[Tensor, ...]:
        fine, middle, coarse = maps
        middle = self.top_down_layers[0](torch.cat([doubled(coarse), middle], 1), texts)
        fine = self.top_down_layers[1](torch.cat([doubled(middle), fine], 1), texts)
        if self.text_enhancer is not None:
            texts = self.text_enhancer(texts, (fine, middle, coarse))
        levels = [fine]
        for shrink, block, lateral in zip(
            self.downsample_layers, self.bottom_up_layers, (middle, coarse), strict=True
        ):
            levels.append(block(torch.cat([shrink(levels[-1]), lateral], 1), texts))
        return tuple(levels)
