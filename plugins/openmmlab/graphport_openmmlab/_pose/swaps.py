"""Stand-ins for mmpose's modules that do not export. Each graph with one takes one size."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from graphport_openmmlab._swaps.pooling import AdaptivePool


class BranchWeights(nn.Module):
    """Lite-HRNet weighs its branches by all of them, each pooled to the size of the last."""

    def __init__(self, source: Any) -> None:
        super().__init__()
        self.weigh = nn.Sequential(source.conv1, source.conv2)
        self.channels = source.channels

    def forward(self, branches: list[Tensor]) -> list[Tensor]:
        sizes = [(int(branch.shape[2]), int(branch.shape[3])) for branch in branches]
        pooled = [_pooled(*each, sizes[-1]) for each in zip(branches, sizes, strict=True)]
        weights = self.weigh(torch.cat(pooled, 1)).split(list(self.channels), 1)
        return [
            branch * functional.interpolate(weight, size)
            for branch, weight, size in zip(branches, weights, sizes, strict=True)
        ]


def _pooled(maps: Tensor, size: tuple[int, int], goal: tuple[int, int]) -> Tensor:
    if size == goal:
        return maps
    if size[0] % goal[0] or size[1] % goal[1]:
        return AdaptivePool(goal, torch.mean).forward(maps)
    return functional.avg_pool2d(maps, (size[0] // goal[0], size[1] // goal[1]))


SWAPS: dict[str, Callable[[Any], nn.Module]] = {
    "mmpose.models.backbones.litehrnet.CrossResolutionWeighting": BranchWeights,
}
