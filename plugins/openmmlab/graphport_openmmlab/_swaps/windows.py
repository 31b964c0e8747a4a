"""Swin's attention, whose own way of joining windows freezes the batch size in a trace."""

from __future__ import annotations

from typing import Any

from torch import Tensor


def free_batch(attention: Any) -> Any:
    attention.window_reverse = _joined
    return attention


def _joined(windows: Tensor, height: int, width: int, side: int) -> Tensor:
    channels = windows.shape[-1]
    grid = windows.reshape(-1, height // side, width // side, side, side, channels)
    return grid.transpose(2, 3).reshape(-1, height, width, channels)
