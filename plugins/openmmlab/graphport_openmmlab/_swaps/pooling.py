"""Adaptive pooling. ONNX has none, and torch exports it only for fixed sizes that divide."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn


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
