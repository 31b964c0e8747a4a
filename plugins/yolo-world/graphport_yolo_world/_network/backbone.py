"""The image backbone, YOLOv8's."""

from __future__ import annotations

from itertools import pairwise

import torch
from torch import Tensor, nn

from graphport_yolo_world._architecture import Architecture
from graphport_yolo_world._network.layers import SplitBlock, Unit


class _PoolingPyramid(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1 = Unit(width, width // 2, 1)
        self.conv2 = Unit(width // 2 * 4, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        maps = [self.conv1(x)]
        for _ in range(3):
            maps.append(nn.functional.max_pool2d(maps[-1], 5, 1, 2))
        result: Tensor = self.conv2(torch.cat(maps, 1))
        return result


class Backbone(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.stem = Unit(3, architecture.widths[0], 3, 2)
        self.stage1, self.stage2, self.stage3, self.stage4 = (
            nn.Sequential(Unit(before, width, 3, 2), SplitBlock(width, width, depth))
            for (before, width), depth in zip(
                pairwise(architecture.widths), architecture.depths, strict=True
            )
        )
        self.stage4.append(_PoolingPyramid(architecture.widths[-1]))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        fine = self.stage2(self.stage1(self.stem(images)))
        middle = self.stage3(fine)
        return fine, middle, self.stage4(middle)
