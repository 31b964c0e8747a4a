"""Which cells of a feature map lie on the input's padding."""

from __future__ import annotations

import torch
from torch import Tensor

from graphport_openmmlab._swaps.sampling import positions


def padding_mask(features: Tensor, images: Tensor, sizes: Tensor) -> Tensor:
    """bool [B, h, w], as nearest-neighbour resizing of the input's own mask would give it.

    ``sizes`` [B, 2] holds each image's height and width. The first cell is never padding.
    """

    def beyond(axis: int) -> Tensor:
        # The same float32 steps as torch takes, since a cell can lie right at the edge.
        step = (torch.ones(()) * images.shape[axis]) / (torch.ones(()) * features.shape[axis])
        return positions(features, axis).float() * step >= sizes[:, axis - 2, None].float().clamp(1)

    return beyond(2)[:, :, None] | beyond(3)[:, None, :]
