"""Adaptive pooling, and the context modules of APCNet and DMNet, which call it as a function.

ONNX has no such operator, and torch exports it only for fixed sizes that divide.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


class AdaptivePool(nn.Module):
    """Reduces each window of rows, and then each window of columns."""

    def __init__(
        self, size: int | tuple[int | None, ...] | None, reduce: Callable[..., Tensor]
    ) -> None:
        super().__init__()
        self.size = size if isinstance(size, tuple | list) else (size, size)
        self.reduce = reduce

    def forward(self, x: Tensor) -> Tensor:
        for axis, count in enumerate(self.size, 2):
            if count is not None:
                windows = [_window(x, axis, index, count) for index in range(count)]
                x = torch.cat([self.reduce(part, axis, keepdim=True) for part in windows], axis)
        return x


def _window(x: Tensor, axis: int, index: int, count: int) -> Tensor:
    """Rounded outwards, so windows overlap where the length does not divide."""
    length = x.shape[axis]
    span = slice(index * length // count, ((index + 1) * length + count - 1) // count)
    return x[:, :, span] if axis == 2 else x[:, :, :, span]


def average_pool(pool: nn.AdaptiveAvgPool2d) -> nn.Module:
    is_global = pool.output_size in (1, (1, 1))  # which has an operator of its own
    return pool if is_global else AdaptivePool(pool.output_size, torch.mean)


def max_pool(pool: nn.AdaptiveMaxPool2d) -> nn.Module:
    return pool if pool.return_indices else AdaptivePool(pool.output_size, torch.amax)


class AdaptiveContext(nn.Module):
    """Each pixel takes its own mixture of a few pooled regions."""

    def __init__(self, source: Any) -> None:
        super().__init__()
        self.source, self.pool = source, AdaptivePool(source.pool_scale, torch.mean)

    def forward(self, x: Tensor) -> Tensor:
        source = self.source
        regions = source.pooled_redu_conv(self.pool(x)).flatten(2)
        x = source.input_redu_conv(x)
        shares = source.gla(x + source.global_info(x.mean((2, 3), keepdim=True))).sigmoid()
        context = (regions @ shares.flatten(2)).reshape(x.shape)
        x = torch.relu(x + source.residual_conv(context))
        return source.fusion_conv(x) if source.fusion else x


class DynamicFilter(nn.Module):
    """A depthwise filter that each image makes for itself.

    It is a sum of shifted maps: a convolution would need a group count that follows the batch.
    """

    def __init__(self, source: Any) -> None:
        super().__init__()
        self.source, self.pool = source, AdaptivePool(source.filter_size, torch.mean)

    def forward(self, x: Tensor) -> Tensor:
        source, side = self.source, self.source.filter_size
        taps = source.filter_gen_conv(self.pool(x))
        height, width = x.shape[2:]
        padded = functional.pad(source.input_redu_conv(x), (side // 2, (side - 1) // 2) * 2)
        terms = (
            padded[:, :, i : i + height, j : j + width] * taps[:, :, i : i + 1, j : j + 1]
            for i, j in product(range(side), repeat=2)
        )
        x = sum(terms, next(terms))
        x = source.activate(x if source.norm is None else source.norm(x))
        fused: Tensor = source.fusion_conv(x) if source.fusion else x
        return fused
