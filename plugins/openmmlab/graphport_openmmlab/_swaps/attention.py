"""The attention operators of CCNet and PSANet."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from graphport_openmmlab._swaps.sampling import positions


class CrissCross(nn.Module):
    """Each pixel attends to its row and its column."""

    def __init__(self, source: Any) -> None:
        super().__init__()
        self.query, self.key, self.value = source.query_conv, source.key_conv, source.value_conv
        self.gamma = source.gamma

    def forward(self, x: Tensor) -> Tensor:
        # All three are [B, H, W, C]. With H and W exchanged, the code for rows serves columns.
        query, key, value = (f(x).permute(0, 2, 3, 1) for f in (self.query, self.key, self.value))
        in_row = query @ key.transpose(2, 3)
        in_column = query.transpose(1, 2) @ key.permute(0, 2, 3, 1)
        itself = positions(x, 2)[:, None] == positions(x, 2)  # its row already holds it
        in_column = in_column.masked_fill(itself, -torch.inf).transpose(1, 2)
        shares, width = torch.cat([in_row, in_column], 3).softmax(3), x.shape[3]
        from_row = shares[..., :width] @ value
        from_column = shares[..., width:].transpose(1, 2) @ value.transpose(1, 2)
        gathered: Tensor = self.gamma((from_row + from_column.transpose(1, 2)).permute(0, 3, 1, 2))
        return x + gathered


class RelativeToAbsolute(nn.Module):
    """PSAMask: from a channel for each displacement to a channel for each pixel."""

    def __init__(self, source: Any) -> None:
        super().__init__()
        self.window = torch.tensor(source.mask_size).expand(2).tolist()
        self.collects = source.psa_type == "collect"

    def forward(self, x: Tensor) -> Tensor:
        batch, _, height, width = x.shape
        pixels = height * width
        # Displacements beyond the window land on a frame of zeros.
        framed = functional.pad(x.reshape(batch, *self.window, pixels), (0, 0, 1, 1, 1, 1))
        rows, columns = self._places(x, 0), self._places(x, 1)
        channel = rows[:, None, :, None] * (self.window[1] + 2) + columns[None, :, None, :]
        index = channel.reshape(pixels, pixels) * pixels + torch.arange(pixels)
        pairs = framed.flatten(1)[:, index if self.collects else index.t()]
        return pairs.reshape(batch, pixels, height, width)

    def _places(self, x: Tensor, side: int) -> Tensor:
        """[other, own]: where the other pixel lies in the framed window around a pixel."""
        steps, length = positions(x, 2 + side).float(), self.window[side]
        place: Tensor = steps[:, None] - steps + (length + 1) // 2
        return place.clamp(0, length + 1).long()
