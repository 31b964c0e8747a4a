"""Padding that follows the input's size. mmcv rounds it in Python, which a trace would freeze."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from torch.nn import functional


class CoveringPad(nn.Module):
    """Adds the least zeros with which a window's steps cover the whole input."""

    def __init__(self, window: Any) -> None:
        super().__init__()
        reaches = ((k - 1) * d for k, d in zip(window.kernel_size, window.dilation, strict=True))
        self.axes = tuple(zip(reaches, window.stride, strict=True))
        self.centred = window.padding != "corner"

    def forward(self, features: Tensor) -> Tensor:
        amounts: list[int] = []
        for length, (reach, stride) in zip(features.shape[2:], self.axes, strict=True):
            lacking = reach - (length - 1) % stride if stride > 1 else reach
            total = (lacking + abs(lacking)) // 2  # max(lacking, 0), with no branch
            before = total // 2 if self.centred else 0
            amounts[:0] = before, total - before
        return functional.pad(features, amounts)


def padded_convolution(source: Any) -> nn.Module:
    geometry = {name: getattr(source, name) for name in ("stride", "dilation", "groups")}
    plain = nn.Conv2d(source.in_channels, source.out_channels, source.kernel_size, **geometry)
    plain.weight, plain.bias = source.weight, source.bias
    return nn.Sequential(CoveringPad(source), plain)
