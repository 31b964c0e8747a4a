"""Swin's attention, whose own way of joining windows freezes lengths in a trace."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from graphport_openmmlab._swaps.sampling import positions

# What Swin adds to the logit of a pair that only the shift has brought together.
_APART = -100.0


def free_batch(attention: Any) -> Any:
    attention.window_reverse = _joined
    return attention


class ShiftedWindows(nn.Module):
    """mmdet's, with a free size too."""

    def __init__(self, source: Any) -> None:
        super().__init__()
        self.w_msa, self.side, self.shift = source.w_msa, source.window_size, source.shift_size

    def forward(self, tokens: Tensor, size: tuple[int, int]) -> Tensor:
        (height, width), side, channels = size, self.side, tokens.shape[2]
        below, right = ((length + side - 1) // side * side - length for length in size)
        grid = functional.pad(
            tokens.reshape(-1, height, width, channels), (0, 0, 0, right, 0, below)
        )
        mask = self._mask(grid) if self.shift else None
        windows = self.w_msa(_split(self._rolled(grid, -1), side), mask=mask)
        grid = self._rolled(_joined(windows, grid.shape[1], grid.shape[2], side), 1)
        return grid[:, :height, :width].reshape(-1, height * width, channels)

    def _rolled(self, grid: Tensor, direction: int) -> Tensor:
        return grid.roll((direction * self.shift,) * 2, (1, 2)) if self.shift else grid

    def _mask(self, grid: Tensor) -> Tensor:
        """[windows, cells, cells]. Along each axis, the last cells have come from the start."""
        rows, columns = (
            (positions(grid, axis) >= grid.shape[axis] - self.shift).float() for axis in (1, 2)
        )
        parts = _split((2 * rows[:, None] + columns)[None, :, :, None], self.side)
        return torch.sign((parts - parts.transpose(1, 2)).abs()) * _APART


def _split(grid: Tensor, side: int) -> Tensor:
    _, height, width, channels = grid.shape
    windows = grid.reshape(-1, height // side, side, width // side, side, channels)
    return windows.transpose(2, 3).reshape(-1, side * side, channels)


def _joined(windows: Tensor, height: int, width: int, side: int) -> Tensor:
    channels = windows.shape[-1]
    grid = windows.reshape(-1, height // side, width // side, side, side, channels)
    return grid.transpose(2, 3).reshape(-1, height, width, channels)
