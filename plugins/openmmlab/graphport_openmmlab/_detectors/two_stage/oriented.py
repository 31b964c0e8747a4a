"""The rotated proposals of Oriented R-CNN. mmrotate decodes them with OpenCV, one at a time."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from graphport_openmmlab._detectors.heads import LIMIT_OF_DELTAS


def rotated_proposals(coder: Any, anchors: Tensor, deltas: Tensor) -> Tensor:
    """[B, A, 5] from upright anchors and deltas [B, A, 6]. The width is the longer side.

    The deltas give an upright box, and a point on its top and on its right side. The lines from
    the centre to those are the rectangle's half diagonals, once both have the longer's length.
    """
    values = deltas * torch.tensor(coder.stds) + torch.tensor(coder.means)
    sizes = anchors[..., 2:] - anchors[..., :2]
    centre = (anchors[..., :2] + anchors[..., 2:]) / 2 + sizes * values[..., :2]
    sizes = sizes * values[..., 2:4].clamp(-LIMIT_OF_DELTAS, LIMIT_OF_DELTAS).exp()
    shifts = values[..., 4:].clamp(-0.5, 0.5)
    half = shifts[..., :1] * 0 + 0.5
    top = sizes * torch.cat([shifts[..., :1], -half], -1)
    right = sizes * torch.cat([half, shifts[..., 1:]], -1)
    reach = torch.max(_length(top), _length(right))
    top, right = top * (reach / _length(top)), right * (reach / _length(right))
    first, second = right + top, right - top
    longer = torch.where(_length(first) > _length(second), first, second)
    across, down = longer[..., :1], longer[..., 1:]
    upright = across == 0
    angle = torch.where(
        upright, -math.pi * half, (down / torch.where(upright, half, across)).atan()
    )
    shorter = torch.min(_length(first), _length(second))
    return torch.cat([centre, _length(longer), shorter, angle], -1)


def upright_around(boxes: Tensor) -> Tensor:
    """x1, y1, x2, y2 of boxes that may be rotated."""
    if int(boxes.shape[-1]) == 4:
        return boxes
    cos, sin = boxes[..., 4:].cos().abs(), boxes[..., 4:].sin().abs()
    half = boxes[..., 2:3] * torch.cat([cos, sin], -1) + boxes[..., 3:4] * torch.cat([sin, cos], -1)
    return torch.cat([boxes[..., :2] - half / 2, boxes[..., :2] + half / 2], -1)


def _length(vectors: Tensor) -> Tensor:
    squares = vectors * vectors
    return (squares[..., :1] + squares[..., 1:]).sqrt()
