"""The context modules of APCNet and DMNet, which call adaptive pooling as a function."""

from __future__ import annotations

from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from graphport_openmmlab._swaps.pooling import AdaptivePool


class AdaptiveContext(nn.Module):
    """Each pixel takes its own mixture of a few pooled regions."""

    def __init__(self, source: Any) -> None:
        super().__init__()
        self.source, self.pool = source, AdaptivePool(source.pool_scale, torch.mean)

    def forward(self, x: Tensor) -> Tensor:
        source = self.source
        regions = source.pooled_redu_conv(self.pool(x)).flatten(2)
        x = source.input_redu_conv(x)
        shares = source.gla(x + source.global_info(x.mean((2, 3), keepdim=True))).sigmoid()
        context = (regions @ shares.flatten(2)).reshape(x.shape)
        x = torch.relu(x + source.residual_conv(context))
        return source.fusion_conv(x) if source.fusion else x


class DynamicFilter(nn.Module):
    """A depthwise filter that each image makes for itself.

    It is a sum of shifted maps: a convolution would need a group count that follows the batch.
    """

    def __init__(self, source: Any) -> None:
        super().__init__()
        self.source, self.pool = source, AdaptivePool(source.filter_size, torch.mean)

    def forward(self, x: Tensor) -> Tensor:
        source, side = self.source, self.source.filter_size
        taps = source.filter_gen_conv(self.pool(x))
        height, width = x.shape[2:]
        padded = functional.pad(source.input_redu_conv(x), (side // 2, (side - 1) // 2) * 2)
        terms = (
            padded[:, :, i : i + height, j : j + width] * taps[:, :, i : i + 1, j : j + 1]
            for i, j in product(range(side), repeat=2)
        )
        x = sum(terms, next(terms))
        x = source.activate(x if source.norm is None else source.norm(x))
        fused: Tensor = source.fusion_conv(x) if source.fusion else x
        return fused
