"""Exportable convolutions: with adaptive padding, deformable ones, and TOOD's head."""

from __future__ import annotations

from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from graphport_openmmlab._swaps.sampling import sample
from graphport_torch.tensors import positions


class SamePadding(nn.Module):
    """Adds the fewest zeros with which a window's steps cover the whole input.

    mmcv rounds these amounts in Python, which a trace would freeze.
    """

    def __init__(self, window: Any) -> None:
        super().__init__()
        reaches = ((k - 1) * d for k, d in zip(window.kernel_size, window.dilation, strict=True))
        self.axes = tuple(zip(reaches, window.stride, strict=True))
        self.centred = window.padding != "corner"

    def forward(self, features: Tensor) -> Tensor:
        amounts: list[int] = []
        for length, (reach, stride) in zip(features.shape[2:], self.axes, strict=True):
            lacking = reach - (length - 1) % stride if stride > 1 else reach
            total = (lacking + abs(lacking)) // 2  # max(lacking, 0), with no branch
            before = total // 2 if self.centred else 0
            amounts[:0] = before, total - before
        return functional.pad(features, amounts)


def padded_convolution(source: Any) -> nn.Module:
    geometry = {name: getattr(source, name) for name in ("stride", "dilation", "groups")}
    plain = nn.Conv2d(source.in_channels, source.out_channels, source.kernel_size, **geometry)
    plain.weight, plain.bias = source.weight, source.bias
    return nn.Sequential(SamePadding(source), plain)


class DeformableConv(nn.Module):
    """A deformable convolution, as bilinear sampling and then a plain 1x1 convolution.

    ``offset`` holds (y, x) for each tap of each deform group, and ``mask`` a factor.
    """

    def __init__(self, conv: Any) -> None:
        super().__init__()
        self.weight = nn.Parameter(conv.weight.detach().flatten(1)[:, :, None, None])
        self.bias = getattr(conv, "bias", None)
        self.groups, self.deform_groups = conv.groups, conv.deform_groups
        self.channels = conv.in_channels
        stride, padding, dilation = (
            torch.tensor(value).expand(2) for value in (conv.stride, conv.padding, conv.dilation)
        )
        self.stride = stride.tolist()
        grid = torch.cartesian_prod(*map(torch.arange, conv.kernel_size))
        #: Where each tap lies for the first output pixel, as (y, x).
        self.taps = grid * dilation - padding

    def forward(self, x: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        taps, per_group = len(self.taps), self.channels // self.deform_groups
        height, width = offset.shape[2:]
        rows = positions(offset, 2)[:, None] * self.stride[0] + self.taps[:, 0, None, None]
        columns = positions(offset, 3) * self.stride[1] + self.taps[:, 1, None, None]
        # From here on, each deform group is an image of its own.
        shifts = offset.reshape(-1, taps, 2, height, width)
        values = sample(
            x.reshape(-1, per_group, x.shape[2], x.shape[3]),
            (rows.float() + shifts[:, :, 0]).flatten(1),
            (columns.float() + shifts[:, :, 1]).flatten(1),
        ).transpose(1, 2)
        if mask is not None:
            values = values * mask.reshape(-1, 1, taps * height * width)
        unfolded = values.reshape(-1, self.channels * taps, height, width)
        return functional.conv2d(unfolded, self.weight, self.bias, groups=self.groups)


class DeformableConvPack(nn.Module):
    """Predicts its own offsets. Channels after them, if there are any, are the mask's logits."""

    def __init__(self, conv: Any) -> None:
        super().__init__()
        self.conv_offset, self.conv = conv.conv_offset, DeformableConv(conv)
        self.offsets = 2 * conv.deform_groups * len(self.conv.taps)

    def forward(self, x: Tensor) -> Tensor:
        predicted = self.conv_offset(x)
        masked = self.conv_offset.out_channels > self.offsets
        mask = predicted[:, self.offsets :].sigmoid() if masked else None
        return self.conv.forward(x, predicted[:, : self.offsets], mask)


def _with_plain_sampling(head: Any) -> nn.Module:
    """TOOD's head moves each channel by an offset of its own, through mmcv's operator."""

    def moved(maps: Tensor, offset: Tensor) -> Tensor:
        height, width = maps.shape[2:]
        shifts = offset.reshape(-1, 2, height, width)
        y = positions(maps, 2).float()[:, None] + shifts[:, 0]
        x = positions(maps, 3).float() + shifts[:, 1]
        values = sample(maps.reshape(-1, 1, height, width), y.flatten(1), x.flatten(1))
        return values.reshape(-1, 4, height, width)

    head.deform_sampling = moved
    swapped: nn.Module = head
    return swapped


def sigmoid_geometric_mean(first: Tensor, second: Tensor) -> Tensor:
    """Runtimes approximate a sigmoid within 1e-7, and its root would be off by up to 3e-4."""
    return ((1 + (-first).exp()).sqrt() * (1 + (-second).exp()).sqrt()).reciprocal()


def exact_head(source: Any) -> nn.Module:
    head, forward = _with_plain_sampling(source), type(source).forward
    # Its own code with other globals, so that mmdet's module stays as it is.
    names = {**forward.__globals__, "sigmoid_geometric_mean": sigmoid_geometric_mean}
    head.forward = MethodType(FunctionType(forward.__code__, names), head)
    return head
