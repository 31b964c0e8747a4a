"""Bilinear sampling in operators of opset 11. GridSample came with 16."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from graphport_torch.tensors import positions


def cell_places(maps: Tensor) -> Tensor:
    """[H x W, 2]: the column and the row of each cell, as floats."""
    rows, columns = (positions(maps, axis).float() for axis in (2, 3))
    return torch.stack([columns + 0 * rows[:, None], rows[:, None] + 0 * columns], 2).flatten(0, 1)


def tokens(maps: Tensor) -> Tensor:
    """[B, C, H, W] as [B, H x W, C]."""
    return maps.flatten(2).transpose(1, 2)


def sample(maps: Tensor, y: Tensor, x: Tensor) -> Tensor:
    """Values [B, N, C] of maps [B, C, H, W] at the pixel coordinates [B, N]. Outside is zero."""
    framed = functional.pad(maps, (1, 1, 1, 1))
    _, channels, height, width = framed.shape
    # One row for each pixel, so that a single index fetches all of its channels.
    table = framed.permute(0, 2, 3, 1).reshape(-1, channels)
    first_row = positions(maps, 0)[:, None] * height
    columns = _neighbours(x, width)
    corners = [
        functional.embedding((first_row + row) * width + column, table)
        * (row_share * column_share).unsqueeze(2)
        for row, row_share in _neighbours(y, height)
        for column, column_share in columns
    ]
    return sum(corners[1:], corners[0])


def _neighbours(place: Tensor, framed_length: int) -> list[tuple[Tensor, Tensor]]:
    """The pixel before and the one after, with their shares. Those outside land on the frame."""
    before = place.floor()
    last = torch.ones(()) * (framed_length - 1)
    return [
        (torch.min((before + step).clamp(min=0), last).long(), share)
        for step, share in ((1, before + 1 - place), (2, place - before))
    ]
