"""Replacements for mmpose's modules that do not export."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from graphport_openmmlab._swaps.pooling import AdaptivePool
from graphport_openmmlab._swaps.sampling import cell_places
from graphport_torch import altered


class BranchWeights(nn.Module):
    """Lite-HRNet weighs its branches by all of them, pooled to the last one's fixed size."""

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


class HybridEncoder(nn.Module):
    """When it is exported, mmpose's own reads positions that were stored for one size."""

    def __init__(self, source: Any) -> None:
        super().__init__()
        self.source = source

    def forward(self, inputs: Sequence[Tensor]) -> Any:
        source, stored = self.source, {}
        for number, level in enumerate(source.use_encoder_idx if source.num_encoder_layers else ()):
            places = source.sincos_pos_enc(position=cell_places(inputs[level]).flip(1))
            stored[f"pos_enc_{number}"] = places.transpose(1, 2).flatten(1)[None]
        return altered(source, **stored).forward(inputs)


SWAPS: dict[str, Callable[[Any], nn.Module]] = {
    "mmpose.models.backbones.litehrnet.CrossResolutionWeighting": BranchWeights,
    "mmpose.models.necks.hybrid_encoder.HybridEncoder": HybridEncoder,
}
