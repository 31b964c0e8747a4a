"""Small builders. Children are named as the checkpoints' keys name them."""

from __future__ import annotations

from collections import OrderedDict

from torch import nn

from graphport.plugin import RequestError
from graphport_scrfd._architecture import Norm


def conv(
    inputs: int,
    outputs: int,
    kernel: int,
    stride: int = 1,
    *,
    groups: int = 1,
    dilation: int = 1,
    bias: bool = False,
) -> nn.Conv2d:
    padding = kernel // 2 * dilation
    return nn.Conv2d(inputs, outputs, kernel, stride, padding, dilation, groups, bias)


def norm(kind: Norm, channels: int) -> nn.Module:
    if kind.type != "GN":
        return nn.BatchNorm2d(channels, kind.eps)
    assert kind.num_groups is not None
    if channels % kind.num_groups:
        raise RequestError(
            f"The config splits {channels} channels into {kind.num_groups} groups.",
            "Give this checkpoint's own config, or correct num_groups.",
        )
    return nn.GroupNorm(kind.num_groups, channels, kind.eps)


def norm_name(kind: Norm) -> str:
    return "gn" if kind.type == "GN" else "bn"


def named(**children: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(children))
