"""Exportable attention layers: CCNet's, PSANet's, multi-head, shifted-window and deformable."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from graphport_openmmlab._swaps.sampling import sample
from graphport_torch.tensors import positions

_MASKS = ("attn_mask", "key_padding_mask")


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


class PsaMask(nn.Module):
    """PSAMask: from a channel for each displacement to a channel for each pixel."""

    def __init__(self, source: Any) -> None:
        super().__init__()
        self.window = torch.tensor(source.mask_size).expand(2).tolist()
        self.collects = source.psa_type == "collect"

    def forward(self, x: Tensor) -> Tensor:
        batch, _, height, width = x.shape
        # Displacements beyond the window land on a frame of zeros.
        framed = functional.pad(x.reshape(batch, *self.window, -1), (0, 0, 1, 1, 1, 1))
        rows, columns = (length + 2 for length in self.window)
        sheet = framed.reshape(batch, rows, columns, height, width).transpose(2, 3)
        sheet = sheet.reshape(batch, rows * height, columns * width)
        # One side at a time: an index for each pair of pixels would take gigabytes.
        sheet = sheet.index_select(1, self._places(x, 0)).transpose(1, 2)
        pairs = sheet.index_select(1, self._places(x, 1)).reshape(-1, width, width, height, height)
        order = (0, 3, 1, 4, 2) if self.collects else (0, 4, 2, 3, 1)
        return pairs.permute(order).reshape(batch, height * width, height, width)

    def _places(self, x: Tensor, side: int) -> Tensor:
        """For each other pixel and each own one: their place along that side of the sheet."""
        own, length = positions(x, 2 + side).long(), self.window[side]
        steps = own.float()
        in_window = (steps[:, None] - steps + (length + 1) // 2).clamp(0, length + 1).long()
        return torch.flatten(in_window * x.shape[2 + side] + own)


class Multihead(nn.MultiheadAttention):
    """Multi-head attention. torch's own is exported with a constant number of keys."""

    def __init__(self, source: nn.MultiheadAttention) -> None:
        vars(self).update(vars(source))

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *more: Any, **named: Any) -> Any:
        extended = self.in_proj_weight is None or self.bias_k is not None or self.add_zero_attn
        given = {name: option for name, option in named.items() if option is not None}
        masks = {n: m for n, m in given.items() if n in _MASKS}
        if extended or more or len(masks) < len(given):
            return super().forward(query, key, value, *more, **named)
        biases = [None] * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        query, key, value = map(
            self._heads, (query, key, value), self.in_proj_weight.chunk(3), biases
        )
        weights = query * self.head_dim**-0.5 @ key.transpose(2, 3)
        for name, hidden in masks.items():
            if name == "key_padding_mask":
                hidden = hidden[:, None, None]
            elif hidden.ndim == 3:  # a mask for each head of each image
                hidden = hidden.reshape(-1, self.num_heads, *hidden.shape[1:])
            added = hidden.is_floating_point()
            weights = weights + hidden if added else weights.masked_fill(hidden, -torch.inf)
        shares = weights.softmax(3)
        mixed = self.out_proj((shares @ value).transpose(1, 2).flatten(2))
        return mixed if self.batch_first else mixed.transpose(0, 1), shares.mean(1)

    def _heads(self, tokens: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Projected, as [B, heads, tokens, head_dim]."""
        x = functional.linear(tokens if self.batch_first else tokens.transpose(0, 1), weight, bias)
        return x.reshape(x.shape[0], -1, self.num_heads, self.head_dim).transpose(1, 2)


def unfused(source: Any) -> Any:
    """mmpretrain's attention calls a fused operator that torch 2.0 cannot export."""
    if source.scaled_dot_product_attention is functional.scaled_dot_product_attention:
        source.scaled_dot_product_attention = _attend
    return source


def uncopied_masks(source: Any) -> Any:
    """mmcv's layer deep-copies a lone mask, and a trace takes such a copy for a number."""

    def listed(layer: Any, arguments: Any, named: dict[str, Any]) -> Any:
        if isinstance(mask := named.get("attn_masks"), Tensor):
            named = {**named, "attn_masks": [mask] * layer.num_attn}
        return arguments, named

    source.register_forward_pre_hook(listed, with_kwargs=True)
    return source


def _attend(query: Tensor, key: Tensor, value: Tensor, dropout_p: float) -> Tensor:
    weights = query * int(query.shape[-1]) ** -0.5 @ key.transpose(-2, -1)
    attended: Tensor = weights.softmax(-1) @ value
    return attended


# What Swin adds to the logit of a pair that only the shift has brought together.
_MASKED_LOGIT = -100.0


def with_dynamic_batch(attention: Any) -> Any:
    attention.window_reverse = _window_reverse
    return attention


class ShiftedWindows(nn.Module):
    """mmdet's Swin attention with dynamic axes. Its own freezes the lengths in a trace."""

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
        windows = self.w_msa(_window_partition(self._rolled(grid, -1), side), mask=mask)
        grid = self._rolled(_window_reverse(windows, grid.shape[1], grid.shape[2], side), 1)
        return grid[:, :height, :width].reshape(-1, height * width, channels)

    def _rolled(self, grid: Tensor, direction: int) -> Tensor:
        return grid.roll((direction * self.shift,) * 2, (1, 2)) if self.shift else grid

    def _mask(self, grid: Tensor) -> Tensor:
        """[windows, cells, cells]. Along each axis, the last cells have come from the start."""
        rows, columns = (
            (positions(grid, axis) >= grid.shape[axis] - self.shift).float() for axis in (1, 2)
        )
        parts = _window_partition((2 * rows[:, None] + columns)[None, :, :, None], self.side)
        return torch.sign((parts - parts.transpose(1, 2)).abs()) * _MASKED_LOGIT


def _window_partition(grid: Tensor, side: int) -> Tensor:
    _, height, width, channels = grid.shape
    windows = grid.reshape(-1, height // side, side, width // side, side, channels)
    return windows.transpose(2, 3).reshape(-1, side * side, channels)


def _window_reverse(windows: Tensor, height: int, width: int, side: int) -> Tensor:
    channels = windows.shape[-1]
    grid = windows.reshape(-1, height // side, width // side, side, side, channels)
    return grid.transpose(2, 3).reshape(-1, height, width, channels)


class DeformableAttention(nn.Module):
    """Multi-scale deformable attention, with dynamic sizes for the levels.

    Each query sums a few samples of each level, taken around its reference point.
    """

    #: GridSample is faster and needs less memory, but came only with opset 16.
    grid_sample = True

    def __init__(self, source: Any) -> None:
        super().__init__()
        self.offsets, self.weights = source.sampling_offsets, source.attention_weights
        self.value_proj, self.output_proj = source.value_proj, source.output_proj
        self.heads, self.levels, self.points = (
            source.num_heads,
            source.num_levels,
            source.num_points,
        )
        self.width = source.value_proj.out_features // self.heads
        self.batch_first = source.batch_first

    def forward(
        self,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        identity: Tensor | None = None,
        query_pos: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        *,
        reference_points: Tensor,
        spatial_shapes: Tensor,
        **_: Any,
    ) -> Tensor:
        identity, value = (query if each is None else each for each in (identity, value))
        query = query if query_pos is None else query + query_pos
        if not self.batch_first:
            query, value = query.transpose(0, 1), value.transpose(0, 1)
        table = self.value_proj(value)
        if key_padding_mask is not None:
            table = table.masked_fill(key_padding_mask[..., None], 0)
        # From here on, each head is an image of its own.
        table = table.transpose(1, 2).reshape(-1, self.width, table.shape[1])
        count = query.shape[1]
        offsets = self.offsets(query).reshape(-1, count, self.heads, self.levels, self.points, 2)
        weights = self.weights(query).reshape(-1, count, self.heads, self.levels * self.points)
        shares = weights.softmax(3).transpose(1, 2).reshape(-1, 1, count, self.levels, self.points)

        terms = []
        start: Any = 0
        for level in range(self.levels):
            height, width = spatial_shapes[level, 0], spatial_shapes[level, 1]
            maps = table[:, :, start : start + height * width].reshape(
                -1, self.width, height, width
            )
            start = start + height * width
            sides = torch.stack([width, height]).float()
            around, steps = reference_points[:, :, None, level, None], offsets[:, :, :, level]
            is_box = reference_points.shape[-1] == 4
            steps = steps / self.points * around[..., 2:] * 0.5 if is_box else steps / sides
            places = (around[..., :2] + steps).transpose(1, 2).reshape(-1, count, self.points, 2)
            terms.append((self._sample(maps, places, sides) * shares[:, :, :, level]).sum(3))
        mixed = sum(terms[1:], terms[0]).reshape(-1, self.heads * self.width, count)
        found: Tensor = self.output_proj(mixed.transpose(1, 2))
        return identity + (found if self.batch_first else found.transpose(0, 1))

    def _sample(self, maps: Tensor, places: Tensor, sides: Tensor) -> Tensor:
        """[B, C, queries, points], at places that run from 0 to 1 across the maps."""
        if self.grid_sample:
            return functional.grid_sample(maps, 2 * places - 1, align_corners=False)
        pixels = (places * sides - 0.5).flatten(1, 2)
        values = sample(maps, pixels[..., 1], pixels[..., 0]).transpose(1, 2)
        return values.reshape(-1, self.width, places.shape[1], self.points)


class Opset11DeformableAttention(DeformableAttention):
    """For opsets below 16."""

    grid_sample = False
