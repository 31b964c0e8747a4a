"""Pooling features from rotated boxes, which ONNX has no operator for."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from graphport.plugin import RequestError
from graphport_openmmlab._swaps.sampling import sample


class RotatedPooling(nn.Module):
    """The settings of mmcv's RoIAlignRotated. ``RotatedLevels`` does its work."""

    def __init__(self, source: Any) -> None:
        super().__init__()
        if source.sampling_ratio <= 0 or not source.aligned:
            raise RequestError(
                "RoIAlignRotated can be exported only aligned, and with a fixed number of samples.",
                "Use a model with aligned=True and a sampling_ratio above 0.",
            )
        self.output_size, self.spatial_scale = source.output_size, source.spatial_scale
        self.sampling_ratio, self.clockwise = source.sampling_ratio, source.clockwise


class RotatedLevels(nn.Module):
    """mmrotate's RotatedSingleRoIExtractor, where each image has the same number of boxes.

    The levels are laid one below the other, so that each box is sampled only once.
    """

    def __init__(self, source: Any) -> None:
        super().__init__()
        self.roi_layers, self.num_inputs = source.roi_layers, source.num_inputs
        self.finest_scale = source.finest_scale

    def forward(self, maps: Sequence[Tensor], rois: Tensor) -> Tensor:
        layer, (batch, channels, _, widest) = self.roi_layers[0], maps[0].shape
        x, y, width, height, angle = (rois[:, place : place + 1] for place in range(1, 6))
        size = (width * height).sqrt() / self.finest_scale + 1e-6
        level = (size >= 2.0 ** torch.arange(1, len(maps))).long().sum(1)
        scale, top, rows, columns = self._places(maps)[level].split(1, 1)
        atlas = torch.cat([functional.pad(each, (0, widest - each.shape[3])) for each in maps], 2)
        cos, sin = angle.cos(), angle.sin() * (1 if layer.clockwise else -1)

        count, pooled = layer.sampling_ratio, []
        for inner in product(range(count), repeat=2):
            down, along = (
                (torch.arange(bins) + (step + 0.5) / count) / bins - 0.5
                for bins, step in zip(layer.output_size, inner, strict=True)
            )
            down, along = (
                (down[:, None] + 0 * along).flatten(),
                (0 * down[:, None] + along).flatten(),
            )
            column = (x + width * along * cos - height * down * sin) * scale - 0.5
            row = (y + width * along * sin + height * down * cos) * scale - 0.5
            # Up to a cell outside, the edge counts.
            near = (column >= -1) & (column <= columns) & (row >= -1) & (row <= rows)
            column = torch.min(column.clamp(min=0), columns - 1).reshape(batch, -1)
            row = (torch.min(row.clamp(min=0), rows - 1) + top).reshape(batch, -1)
            pooled.append(sample(atlas, row, column) * near.float().reshape(batch, -1, 1))
        mean: Tensor = sum(pooled[1:], pooled[0]) / len(pooled)
        return mean.reshape(-1, *layer.output_size, int(channels)).permute(0, 3, 1, 2)

    def _places(self, maps: Sequence[Tensor]) -> Tensor:
        """For each level: its scale, its first row, and its numbers of rows and columns."""
        one = torch.ones(1)
        places, top = [], one * 0
        for layer, each in zip(self.roi_layers, maps, strict=False):
            rows, columns = one * each.shape[2], one * each.shape[3]
            places.append(torch.cat([one * layer.spatial_scale, top, rows, columns]))
            top = top + rows
        return torch.stack(places)
