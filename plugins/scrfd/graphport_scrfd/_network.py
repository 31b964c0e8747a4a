"""SCRFD's backbones, neck and head. Children are named as the checkpoints' keys name them."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from graphport.plugin import RequestError
from graphport_scrfd._architecture import (
    Architecture,
    Head,
    MobileBlocks,
    MobileNet,
    Neck,
    Norm,
    ResNet,
)
from graphport_scrfd._description import KEYPOINTS, Normalisation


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


def _norm_name(kind: Norm) -> str:
    return "gn" if kind.type == "GN" else "bn"


def _named(**children: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(children))


class _Backbone(nn.Module):
    """Runs its children in the order in which they were added, and returns the chosen stages."""

    def __init__(
        self, stem: dict[str, nn.Module], stages: Sequence[nn.Module], out_indices: Sequence[int]
    ) -> None:
        super().__init__()
        layers = {f"layer{index + 1}": stage for index, stage in enumerate(stages)}
        for name, child in (stem | layers).items():
            self.add_module(name, child)
        self._returned = {f"layer{index + 1}" for index in out_indices}

    def forward(self, features: Tensor) -> list[Tensor]:
        maps = []
        for name, child in self.named_children():
            features = child(features)
            if name in self._returned:
                maps.append(features)
        return maps


def _build_backbone(config: MobileNet | ResNet) -> _Backbone:
    return _mobilenet(config) if isinstance(config, MobileNet) else _resnet(config)


def _mobilenet(config: MobileNet) -> _Backbone:
    def unit(layer: nn.Conv2d) -> list[nn.Module]:
        return [layer, nn.BatchNorm2d(layer.out_channels), nn.ReLU()]

    def separable(inputs: int, outputs: int, stride: int) -> nn.Module:
        return nn.Sequential(
            *unit(conv(inputs, inputs, 3, stride, groups=inputs)), *unit(conv(inputs, outputs, 1))
        )

    blocks = config.block_cfg or MobileBlocks()
    widths = blocks.stage_planes
    stem = nn.Sequential(
        nn.Sequential(*unit(conv(3, widths[0], 3, 2))), separable(widths[0], widths[1], 1)
    )
    stages = [
        nn.Sequential(
            separable(before, width, 2), *(separable(width, width, 1) for _ in range(count - 1))
        )
        for before, width, count in zip(widths[1:-1], widths[2:], blocks.stage_blocks, strict=True)
    ]
    return _Backbone({"stem": stem}, stages, config.out_indices)


class _Residual(nn.Module):
    def __init__(
        self, config: ResNet, inputs: int, planes: int, stride: int, dilation: int
    ) -> None:
        super().__init__()
        if config.bottleneck:
            first, second = (stride, 1) if config.style == "caffe" else (1, stride)
            convs = [
                conv(inputs, planes, 1, first),
                conv(planes, planes, 3, second, dilation=dilation),
                conv(planes, 4 * planes, 1),
            ]
        else:
            convs = [conv(inputs, planes, 3, stride, dilation=dilation), conv(planes, planes, 3)]
        self.width = convs[-1].out_channels
        self._steps = [
            (f"conv{n}", f"{_norm_name(config.norm_cfg)}{n}") for n in range(1, len(convs) + 1)
        ]
        for (conv_name, bn_name), layer in zip(self._steps, convs, strict=True):
            self.add_module(conv_name, layer)
            self.add_module(bn_name, norm(config.norm_cfg, layer.out_channels))

        shortcut: list[nn.Module] = []
        if stride > 1 or inputs != self.width:
            if config.type == "ResNet":
                shortcut = [conv(inputs, self.width, 1, stride)]
            else:
                pool = nn.AvgPool2d(stride, stride, ceil_mode=True, count_include_pad=False)
                shortcut = [pool if stride > 1 else nn.Identity(), conv(inputs, self.width, 1)]
            shortcut.append(norm(config.norm_cfg, self.width))
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, inputs: Tensor) -> Tensor:
        features = inputs
        for index, (conv_name, bn_name) in enumerate(self._steps):
            features = features.relu() if index else features
            features = self.get_submodule(bn_name)(self.get_submodule(conv_name)(features))
        summed: Tensor = features + self.downsample(inputs)
        return summed.relu()


def _resnet(config: ResNet) -> _Backbone:
    width = config.stem_channels or config.base_channels
    stem: dict[str, nn.Module]
    if config.type == "ResNet":
        first_norm = f"{_norm_name(config.norm_cfg)}1"
        stem = {
            "conv1": conv(3, width, 7, 2),
            first_norm: norm(config.norm_cfg, width),
            "relu": nn.ReLU(),
        }
    else:
        convs = (
            conv(3, width // 2, 3, 2),
            conv(width // 2, width // 2, 3),
            conv(width // 2, width, 3),
        )
        layers = (
            part for c in convs for part in (c, norm(config.norm_cfg, c.out_channels), nn.ReLU())
        )
        stem = {"stem": nn.Sequential(*layers)}
    stem["maxpool"] = nn.MaxPool2d(2, 2) if config.type == "ResNetV1e" else nn.MaxPool2d(3, 2, 1)

    stages = []
    for stage in range(config.num_stages):
        blocks = []
        for index in range(config.counts[stage]):
            stride = 1 if index else config.strides[stage]
            blocks.append(
                _Residual(config, width, config.planes[stage], stride, config.dilations[stage])
            )
            width = blocks[-1].width
        stages.append(nn.Sequential(*blocks))
    return _Backbone(stem, stages, config.out_indices)


class _PathAggregation(nn.Module):
    """PAFPN. It is linear: no normalisation and no activation."""

    def __init__(self, config: Neck) -> None:
        super().__init__()
        self._config = config
        width, widths = config.out_channels, config.in_channels[config.start_level :]
        self._extra_from = "on_input" if config.add_extra_convs is True else config.add_extra_convs

        def layers(inputs: Sequence[int], kernel: int, stride: int = 1) -> nn.ModuleList:
            return nn.ModuleList(
                _named(conv=conv(each, width, kernel, stride, bias=True)) for each in inputs
            )

        self.lateral_convs = layers(widths, 1)
        self.fpn_convs = layers([width] * len(widths), 3)
        if self._extra_from:
            first = widths[-1] if self._extra_from == "on_input" else width
            extra = [first, *[width] * config.num_outs][: config.num_outs - len(widths)]
            self.fpn_convs.extend(layers(extra, 3, 2))
        self.downsample_convs = layers([width] * (len(widths) - 1), 3, 2)
        self.pafpn_convs = layers([width] * (len(widths) - 1), 3)

    def forward(self, stages: Sequence[Tensor]) -> list[Tensor]:
        inputs = stages[self._config.start_level :]
        laterals = [layer(each) for layer, each in zip(self.lateral_convs, inputs, strict=True)]
        for level in reversed(range(len(laterals) - 1)):
            # To a size, not by a factor: sides that are off the stride do not halve evenly.
            above = functional.interpolate(laterals[level + 1], size=laterals[level].shape[2:])
            laterals[level] = laterals[level] + above

        merged = [self.fpn_convs[level](each) for level, each in enumerate(laterals)]
        outputs = [merged[0]]
        for level, (down, smooth) in enumerate(
            zip(self.downsample_convs, self.pafpn_convs, strict=True), 1
        ):
            merged[level] = merged[level] + down(merged[level - 1])
            outputs.append(smooth(merged[level]))

        previous = {"on_input": inputs[-1], "on_lateral": laterals[-1]}.get(
            str(self._extra_from), outputs[-1]
        )
        for level in range(len(inputs), self._config.num_outs):
            if not self._extra_from:
                previous = functional.max_pool2d(previous, 1, 2)
            else:
                rectify = self._config.relu_before_extra_convs and level > len(inputs)
                previous = self.fpn_convs[level](previous.relu() if rectify else previous)
            outputs.append(previous)
        return outputs


class _Scale(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(1.0))

    def forward(self, distances: Tensor) -> Tensor:
        return distances * self.scale


def _tower(config: Head, width: int, depth: int) -> nn.Module:
    def unit(layer: nn.Conv2d) -> nn.Module:
        normalise = {_norm_name(config.norm_cfg): norm(config.norm_cfg, layer.out_channels)}
        return _named(conv=layer, **normalise, relu=nn.ReLU())

    def step(inputs: int) -> nn.Module:
        if not config.dw_conv:
            return unit(conv(inputs, width, 3))
        return _named(
            depthwise_conv=unit(conv(inputs, inputs, 3, groups=inputs)),
            pointwise_conv=unit(conv(inputs, width, 1)),
        )

    return nn.Sequential(*(step(width if index else config.in_channels) for index in range(depth)))


class _DetectionHead(nn.Module):
    def __init__(self, config: Head) -> None:
        super().__init__()
        strides, anchors = config.anchor_generator.strides, config.anchor_generator.per_cell
        self._tags = ["0" if config.strides_share else f"({s}, {s})" for s in strides]
        self.cls_stride_convs, self.reg_stride_convs = nn.ModuleDict(), nn.ModuleDict()
        self.stride_cls, self.stride_reg, self.stride_kps = (nn.ModuleDict() for _ in range(3))
        for level, tag in enumerate(dict.fromkeys(self._tags)):
            width = int(
                config.feat_channels * (config.feat_mults[level] if config.feat_mults else 1)
            )
            depth = (
                config.stacked_convs
                if isinstance(config.stacked_convs, int)
                else config.stacked_convs[level]
            )
            self.cls_stride_convs[tag] = _tower(config, width, depth)
            if not config.cls_reg_share:
                self.reg_stride_convs[tag] = _tower(config, width, depth)
            self.stride_cls[tag] = conv(width, anchors * config.class_channels, 3, bias=True)
            self.stride_reg[tag] = conv(width, anchors * 4 * config.bins, 3, bias=True)
            if config.use_kps:
                self.stride_kps[tag] = conv(width, anchors * 2 * KEYPOINTS, 3, bias=True)
        self.scales = nn.ModuleList(_Scale() if config.scaled else nn.Identity() for _ in strides)
        # Every checkpoint has this buffer, whether or not its boxes come as bins.
        self.integral = nn.Module()
        self.integral.register_buffer("project", torch.arange(config.reg_max + 1.0))

    def forward(self, levels: Sequence[Tensor]) -> tuple[Tensor, ...]:
        maps = []
        for features, tag, scale in zip(levels, self._tags, self.scales, strict=True):
            for_classes = self.cls_stride_convs[tag](features)
            for_boxes = (
                self.reg_stride_convs[tag](features) if self.reg_stride_convs else for_classes
            )
            maps += [self.stride_cls[tag](for_classes), scale(self.stride_reg[tag](for_boxes))]
            if self.stride_kps:
                maps.append(self.stride_kps[tag](for_boxes))
        return tuple(maps)


class Scrfd(nn.Module):
    """Gives each level's class logits, box distances and any keypoint offsets, as NCHW maps."""

    def __init__(self, config: Architecture) -> None:
        super().__init__()
        self.backbone = _build_backbone(config.backbone)
        self.neck = _PathAggregation(config.neck)
        self.bbox_head = _DetectionHead(config.bbox_head)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        maps: tuple[Tensor, ...] = self.bbox_head(self.neck(self.backbone(images)))
        return maps


class Renormalised(nn.Module):
    """Takes images that are normalised in one way, for a network that was trained with another.

    The first convolution pads with zeros, so a shift cannot be folded into its weights.
    """

    def __init__(self, network: Scrfd, given: Normalisation, trained: Normalisation) -> None:
        super().__init__()
        self.network = network
        self._order = [0, 1, 2] if given.to_rgb == trained.to_rgb else [2, 1, 0]
        mean, std = (torch.tensor(each)[self._order] for each in (given.mean, given.std))
        own_mean, own_std = torch.tensor(trained.mean), torch.tensor(trained.std)
        self._scale = (std / own_std).view(3, 1, 1)
        self._shift = ((mean - own_mean) / own_std).view(3, 1, 1)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        maps: tuple[Tensor, ...] = self.network(images[:, self._order] * self._scale + self._shift)
        return maps
