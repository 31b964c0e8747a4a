"""The ``model`` part of an SCRFD config, typed. A key that is not known here is refused."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeInt, model_validator

from graphport.plugin import RequestError
from graphport_mmconfig import ConfigSection, read_section

# The limits lie far above real use, and keep a wrong config from filling the memory.
Width = Annotated[int, Field(gt=0, le=8192)]
Count = Annotated[int, Field(gt=0, le=200)]

_BASIC_DEPTHS = {
    0: (2, 2, 2, 2), 18: (2, 2, 2, 2), 19: (2, 4, 4, 1), 20: (2, 3, 2, 2), 22: (2, 4, 3, 1),
    24: (2, 4, 4, 1), 26: (2, 4, 4, 2), 28: (2, 5, 4, 2), 29: (2, 6, 3, 2), 30: (2, 5, 5, 2),
    32: (2, 6, 5, 2), 34: (3, 4, 6, 3), 35: (3, 6, 4, 3), 38: (3, 8, 4, 3), 40: (3, 8, 5, 3),
}  # fmt: skip
_BOTTLENECK_DEPTHS = {
    50: (3, 4, 6, 3), 56: (3, 8, 4, 3), 68: (3, 10, 6, 3), 74: (3, 12, 6, 3),
    101: (3, 4, 23, 3), 152: (3, 8, 36, 3),
}  # fmt: skip


class Norm(ConfigSection):
    ignored = ("requires_grad", "momentum")

    type: Literal["BN", "BN2d", "SyncBN", "GN"]
    num_groups: Width | None = None
    eps: float = 1e-5

    @model_validator(mode="after")
    def _groups(self) -> Norm:
        if self.type == "GN" and self.num_groups is None:
            raise ValueError("GN needs num_groups")
        return self


class MobileBlocks(ConfigSection):
    stage_planes: tuple[Width, Width, Width, Width, Width, Width] = (8, 16, 32, 64, 128, 256)
    stage_blocks: tuple[Count, Count, Count, Count] = (2, 4, 4, 2)


class MobileNet(ConfigSection):
    fixed: ClassVar[Mapping[str, Any]] = {"in_channels": 3, "num_stages": 4}

    type: Literal["MobileNetV1"]
    block_cfg: MobileBlocks | None = None
    out_indices: tuple[Literal[0, 1, 2, 3], ...] = (0, 1, 2, 3)


class ResidualBlocks(ConfigSection):
    block: str
    stage_blocks: tuple[Count, ...]
    stage_planes: tuple[Width, ...] | None = None


class ResNet(ConfigSection):
    ignored = ("norm_eval", "frozen_stages", "with_cp", "zero_init_residual", "stage_with_dcn")
    fixed: ClassVar[Mapping[str, Any]] = {
        "in_channels": 3,
        "conv_cfg": None,
        "dcn": None,
        "plugins": None,
        "no_pool33": False,
    }

    type: Literal["ResNet", "ResNetV1d", "ResNetV1e"]
    depth: int
    block_cfg: ResidualBlocks | None = None
    base_channels: Width = 64
    stem_channels: Width | None = None
    num_stages: Literal[1, 2, 3, 4] = 4
    strides: tuple[Count, ...] = (1, 2, 2, 2)
    dilations: tuple[Count, ...] = (1, 1, 1, 1)
    out_indices: tuple[Literal[0, 1, 2, 3], ...] = (0, 1, 2, 3)
    style: Literal["pytorch", "caffe"] = "pytorch"
    norm_cfg: Norm = Norm(type="BN")

    @model_validator(mode="after")
    def _complete(self) -> ResNet:
        if self.block_cfg is None and self.depth not in _BASIC_DEPTHS | _BOTTLENECK_DEPTHS:
            raise ValueError(f"depth {self.depth} is not known, and there is no block_cfg")
        if (
            min(map(len, (self.counts, self.planes, self.strides, self.dilations)))
            < self.num_stages
        ):
            raise ValueError(
                f"blocks, planes, strides and dilations need {self.num_stages} entries each"
            )
        return self

    @property
    def bottleneck(self) -> bool:
        return (
            self.block_cfg.block != "BasicBlock"
            if self.block_cfg
            else self.depth in _BOTTLENECK_DEPTHS
        )

    @property
    def counts(self) -> tuple[int, ...]:
        return (
            self.block_cfg.stage_blocks
            if self.block_cfg
            else (_BASIC_DEPTHS | _BOTTLENECK_DEPTHS)[self.depth]
        )

    @property
    def planes(self) -> tuple[int, ...]:
        given = self.block_cfg.stage_planes if self.block_cfg else None
        return given or tuple(self.base_channels * 2**stage for stage in range(4))


class Neck(ConfigSection):
    ignored = ("no_norm_on_lateral",)
    fixed: ClassVar[Mapping[str, Any]] = {
        "end_level": -1,
        "conv_cfg": None,
        "norm_cfg": None,
        "act_cfg": None,
        "extra_convs_on_inputs": True,
    }

    type: Literal["PAFPN"]
    in_channels: tuple[Width, ...]
    out_channels: Width
    num_outs: Count
    start_level: NonNegativeInt = 0
    add_extra_convs: Literal["on_input", "on_lateral", "on_output"] | bool = False
    relu_before_extra_convs: bool = False


class Anchors(ConfigSection):
    ignored = ("base_sizes", "scale_major")
    fixed: ClassVar[Mapping[str, Any]] = {
        "type": "AnchorGenerator",
        "centers": None,
        "center_offset": 0,
    }

    strides: tuple[Width, ...]
    ratios: tuple[float, ...] = Field(min_length=1)
    scales: tuple[float, ...] | None = None
    octave_base_scale: float | None = None
    scales_per_octave: Count = 1

    @property
    def per_cell(self) -> int:
        return len(self.ratios) * (len(self.scales) if self.scales else self.scales_per_octave)


class Head(ConfigSection):
    ignored = ("loss_bbox", "loss_kps", "train_cfg", "test_cfg", "reg_decoded_bbox")
    fixed: ClassVar[Mapping[str, Any]] = {"conv_cfg": None}

    type: Literal["SCRFDHead"]
    num_classes: Width
    in_channels: Width
    anchor_generator: Anchors
    feat_channels: Width = 256
    stacked_convs: Count | tuple[Count, ...] = 4
    feat_mults: tuple[Annotated[float, Field(gt=0, le=16)], ...] | None = None
    norm_cfg: Norm = Norm(type="GN", num_groups=32)
    cls_reg_share: bool = False
    strides_share: bool = True
    scale_mode: int = 1
    dw_conv: bool = False
    use_kps: bool = False
    loss_cls: dict[str, Any] | None = None
    loss_dfl: dict[str, Any] | bool | None = None
    reg_max: Count = 8

    @model_validator(mode="after")
    def _one_entry_a_level(self) -> Head:
        needed = 1 if self.strides_share else len(self.anchor_generator.strides)
        for name in ("stacked_convs", "feat_mults"):
            if isinstance(entries := getattr(self, name), tuple) and len(entries) < needed:
                raise ValueError(f"{name} needs {needed} entries")
        return self

    @property
    def sigmoid(self) -> bool:
        return self.loss_cls is None or bool(self.loss_cls.get("use_sigmoid", False))

    @property
    def class_channels(self) -> int:
        return self.num_classes + (not self.sigmoid)

    @property
    def bins(self) -> int:
        return self.reg_max + 1 if self.loss_dfl else 1

    @property
    def scaled(self) -> bool:
        return self.scale_mode == 2 or (self.scale_mode > 0 and self.strides_share)


class Architecture(ConfigSection):
    ignored = ("train_cfg", "test_cfg")

    type: Literal["SCRFD"]
    backbone: MobileNet | ResNet = Field(discriminator="type")
    neck: Neck
    bbox_head: Head

    @model_validator(mode="after")
    def _parts_fit(self) -> Architecture:
        strides = self.bbox_head.anchor_generator.strides
        used = len(self.backbone.out_indices) - self.neck.start_level
        if len(self.neck.in_channels) != len(self.backbone.out_indices):
            raise ValueError("neck.in_channels needs an entry for each of backbone.out_indices")
        if not 1 <= used <= self.neck.num_outs or self.neck.num_outs != len(strides):
            raise ValueError(
                f"the neck makes {self.neck.num_outs} levels from {used}, "
                f"and the head has {len(strides)} strides"
            )
        return self


def read_architecture(config: Mapping[str, Any], origin: str) -> Architecture:
    model = config.get("model")
    kind = model.get("type") if isinstance(model, dict) else None
    if kind != "SCRFD":
        found = f"its model is of type {kind}" if kind else "it sets no model type"
        raise RequestError(
            f"{origin} is not an SCRFD config: {found}.",
            "Give this checkpoint's config with --config.",
        )
    return read_section(Architecture, model, origin, "model")
