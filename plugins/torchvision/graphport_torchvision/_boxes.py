"""Anchors and decoding for a whole batch, at any size."""

import math

import torch
from torch import Tensor

_LARGEST_LOGARITHM = math.log(1000 / 16)


def anchor_maps(first: Tensor, images: Tensor, features: Tensor) -> Tensor:
    """[1, anchors, 4, H, W], from those of the first cell.

    A level's stride is the input's side over its own, rounded down.
    """
    pixels, cells = torch.ones_like(images[0, 0]), torch.ones_like(features[0, 0])
    places = [
        (cells.cumsum(axis) - 1) * (own.sum() / cells.sum(axis)[0] + 1e-4).floor()
        for axis, own in ((1, pixels[0]), (0, pixels[:, 0]))
    ]
    return first[None, :, :, None, None] + torch.stack(places * 2)


def moved(anchors: Tensor, deltas: Tensor) -> Tensor:
    """Corners, from shifts of the centre and logarithms of the size. Both are [B, N, 4, ...]."""
    sizes = anchors[:, :, 2:] - anchors[:, :, :2]
    centres = anchors[:, :, :2] + sizes * (deltas[:, :, :2] + 0.5)
    halves = sizes * deltas[:, :, 2:].clamp(max=_LARGEST_LOGARITHM).exp() / 2
    return torch.cat([centres - halves, centres + halves], 2)


def far_corners(sizes: Tensor) -> Tensor:
    """[B, 1, 4]: each image's width, height, width and height."""
    return torch.stack([sizes[:, 1], sizes[:, 0]] * 2, 1).float()[:, None]


def without_background(scores: Tensor) -> Tensor:
    return scores * (torch.arange(int(scores.shape[2])) > 0)
