"""MobileNetV1 and the ResNets."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor, nn

from graphport_scrfd._architecture import MobileBlocks, MobileNet, ResNet
from graphport_scrfd._layers import conv, norm, norm_name


class Backbone(nn.Module):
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


def build_backbone(config: MobileNet | ResNet) -> Backbone:
    return _mobilenet(config) if isinstance(config, MobileNet) else _resnet(config)


def _mobilenet(config: MobileNet) -> Backbone:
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
    return Backbone({"stem": stem}, stages, config.out_indices)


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
            (f"conv{n}", f"{norm_name(config.norm_cfg)}{n}") for n in range(1, len(convs) + 1)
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


def _resnet(config: ResNet) -> Backbone:
    width = config.stem_channels or config.base_channels
    stem: dict[str, nn.Module]
    if config.type == "ResNet":
        first_norm = f"{norm_name(config.norm_cfg)}1"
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
    return Backbone(stem, stages, config.out_indices)
