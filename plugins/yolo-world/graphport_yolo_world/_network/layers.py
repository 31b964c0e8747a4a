"""Parts that the backbone, the neck and the head share. Children are named as checkpoints' keys."""

from __future__ import annotations

import torch
from torch import Tensor, nn

NORM_EPSILON = 1e-3


class Unit(nn.Module):
    def __init__(
        self, inputs: int, outputs: int, kernel: int, stride: int = 1, *, silu: bool = True
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
        self.bn = nn.BatchNorm2d(outputs, eps=NORM_EPSILON)
        self.activation = nn.SiLU() if silu else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.activation(self.bn(self.conv(x)))
        return result


class _Bottleneck(nn.Module):
    def __init__(self, width: int, residual: bool) -> None:
        super().__init__()
        self.conv1, self.conv2 = Unit(width, width, 3), Unit(width, width, 3)
        self.residual = residual

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.conv2(self.conv1(x))
        return result + x if self.residual else result


class SplitBlock(nn.Module):
    """With a ``guide`` it is the neck's form: one more branch, and no residual connections."""

    def __init__(
        self, inputs: int, outputs: int, depth: int, guide: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.half_width = half = outputs // 2
        self.main_conv = Unit(inputs, 2 * half, 1)
        self.final_conv = Unit((depth + 2 + (guide is not None)) * half, outputs, 1)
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


def doubled(x: Tensor) -> Tensor:
    result: Tensor = nn.functional.interpolate(x, scale_factor=2.0, mode="nearest")
    return result
