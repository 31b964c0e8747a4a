"""RoI pooling of upright and rotated boxes, in shapes that never depend on the data."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision import ops

from graphport.plugin import RequestError
from graphport_openmmlab._swaps.sampling import sample


class RoiAlign(nn.Module):
    def __init__(self, source: Any) -> None:
        super().__init__()
        if source.pool_mode != "avg":
            raise RequestError(
                "RoIAlign with max pooling cannot be exported: ONNX takes another maximum.",
                "Use a model with pool_mode='avg'.",
            )
        self.output_size, self.spatial_scale = source.output_size, source.spatial_scale
        self.sampling_ratio, self.aligned = source.sampling_ratio, source.aligned

    def forward(self, features: Tensor, rois: Tensor) -> Tensor:
        settings = (self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned)
        pooled: Tensor = ops.roi_align(features, rois, *settings)
        return pooled


class Opset11RoiAlign(RoiAlign):
    """Before opset 16 the operator has no half-pixel shift, and widens boxes to one cell.

    So a thinner box is pooled from two whole cells around it. Along that axis the features are
    straight lines between three values, from which the samples that were wanted follow.
    """

    def forward(self, features: Tensor, rois: Tensor) -> Tensor:
        if not self.aligned:
            return super().forward(features, rois)
        ratio = max(self.sampling_ratio, 1)
        rows, columns = (side * ratio for side in self.output_size)
        corners = rois[:, 1:] * self.spatial_scale - 0.5
        left, right, across = _widened(corners[:, 0], corners[:, 2], features.shape[3], columns)
        top, bottom, down = _widened(corners[:, 1], corners[:, 3], features.shape[2], rows)
        boxes = torch.stack([rois[:, 0], left, top, right, bottom], 1)
        pooled = ops.roi_align(features, boxes, (rows, columns), 1.0, min(self.sampling_ratio, 1))
        pooled = down[:, None] @ pooled @ across.transpose(1, 2)[:, None]
        if self.sampling_ratio <= 0:  # which takes no samples from a box with no area
            has_area = (corners[:, 2] > corners[:, 0]) & (corners[:, 3] > corners[:, 1])
            pooled = pooled * has_area.float()[:, None, None, None]
        return functional.avg_pool2d(pooled, ratio) if ratio > 1 else pooled


def _widened(start: Tensor, end: Tensor, cells: int, samples: int) -> tuple[Tensor, Tensor, Tensor]:
    """The ends to pool between, and the matrices from those samples to the wanted ones."""

    def shares(places: Tensor) -> Tensor:
        return (1 - (places.unsqueeze(-1) - torch.arange(3.0)).abs()).clamp(min=0)

    middles = (np.arange(samples) + 0.5) / samples
    taken = (1 - abs(2 * middles[:, None] - np.arange(3))).clip(0)
    steps, to_knots, same = (
        torch.from_numpy(each).float() for each in (middles, np.linalg.pinv(taken), np.eye(samples))
    )
    first = torch.min(start.floor(), torch.ones(()) * cells - 2)
    wanted = shares((start - first)[:, None] + (end - start)[:, None] * steps) @ to_knots
    thin = end - start < 1
    matrices = torch.where(thin[:, None, None], wanted, same)
    return torch.where(thin, first, start), torch.where(thin, first + 2, end), matrices


class SingleRoiExtractor(nn.Module):
    """mmdet's SingleRoIExtractor. Every level gets every box, and gives 0 for those of others."""

    def __init__(self, source: Any) -> None:
        super().__init__()
        self.roi_layers, self.num_inputs = source.roi_layers, source.num_inputs
        self.finest_scale, self._rescaled = source.finest_scale, source.roi_rescale

    def forward(
        self, maps: Sequence[Tensor], rois: Tensor, roi_scale_factor: float | None = None
    ) -> Tensor:
        if len(maps) == 1:
            whole: Tensor = self.roi_layers[0](maps[0], rois)
            return whole
        sides = rois[:, 3:] - rois[:, 1:3]
        size = (sides[:, :1] * sides[:, 1:]).sqrt() / self.finest_scale + 1e-6
        level = (size >= 2.0 ** torch.arange(1, len(maps))).float().sum(1, keepdim=True)
        if roi_scale_factor is not None:
            rois = self._rescaled(rois, roi_scale_factor)
        pooled: list[Tensor] = []
        for index, (layer, features) in enumerate(zip(self.roi_layers, maps, strict=False)):
            outside = torch.tensor([0, -8.0, -8, -6, -6]) / layer.spatial_scale
            pooled.append(layer(features, torch.where(level == index, rois, outside)))
        return sum(pooled[1:], pooled[0])


class GenericRoiExtractor(nn.Module):
    """mmdet's GenericRoIExtractor, which writes into a tensor of the traced length."""

    def __init__(self, source: Any) -> None:
        super().__init__()
        self.source, self.num_inputs = source, source.num_inputs

    def forward(
        self, maps: Sequence[Tensor], rois: Tensor, roi_scale_factor: float | None = None
    ) -> Tensor:
        source = self.source
        if len(maps) == 1:
            whole: Tensor = source.roi_layers[0](maps[0], rois)
            return whole
        if roi_scale_factor is not None:
            rois = source.roi_rescale(rois, roi_scale_factor)
        pooled = [layer(each, rois) for layer, each in zip(source.roi_layers, maps, strict=False)]
        pooled = list(map(source.pre_module, pooled)) if source.with_pre else pooled
        joined = sum(pooled[1:], pooled[0]) if source.aggregation == "sum" else torch.cat(pooled, 1)
        result: Tensor = source.post_module(joined) if source.with_post else joined
        return result


class RotatedRoiAlign(nn.Module):
    """The settings of mmcv's RoIAlignRotated. ``RotatedRoiExtractor`` does its work."""

    def __init__(self, source: Any) -> None:
        super().__init__()
        if source.sampling_ratio <= 0 or not source.aligned:
            raise RequestError(
                "RoIAlignRotated can be exported only aligned, and with a fixed number of samples.",
                "Use a model with aligned=True and a sampling_ratio above 0.",
            )
        self.output_size, self.spatial_scale = source.output_size, source.spatial_scale
        self.sampling_ratio, self.clockwise = source.sampling_ratio, source.clockwise


class RotatedRoiExtractor(nn.Module):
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
