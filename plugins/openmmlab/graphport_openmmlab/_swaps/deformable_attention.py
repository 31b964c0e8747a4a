"""Multi-scale deformable attention, with the levels' sizes free in a trace."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from graphport_openmmlab._swaps.sampling import sample


class DeformableAttention(nn.Module):
    """Each query sums a few samples of each level, taken around its reference point."""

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


class EarlyDeformableAttention(DeformableAttention):
    """For opsets below 16."""

    grid_sample = False
