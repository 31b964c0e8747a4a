"""The ``model`` part of a YOLO-World config, typed. A key that is not known here is refused."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, PositiveInt, model_validator

from graphport_mmconfig import ConfigSection
from graphport_yolo_world._architecture import STRIDES

_Levels = tuple[PositiveInt, PositiveInt, PositiveInt]
_Factor = Annotated[float, Field(gt=0, le=100)]
_Share = Annotated[float, Field(ge=0, le=1)]
_Divisor = Annotated[float, Field(gt=0)]
_TRAINING = ("freeze_", "frozen_", "loss_", "init_cfg", "train_cfg", "_scope_", "_delete_")


class Section(ConfigSection):
    training_prefixes = _TRAINING

    @model_validator(mode="before")
    @classmethod
    def _unscoped(cls, values: Any) -> Any:
        if isinstance(values, dict) and "type" in values:
            return {**values, "type": without_scope(values["type"])}
        return values


def without_scope(name: Any) -> str:
    return str(name).rpartition(".")[2]


class Norm(Section):
    ignored = ("momentum", "requires_grad")

    type: Literal["BN", "BN2d", "SyncBN"]
    eps: float = 1e-5

    @model_validator(mode="after")
    def _upstreams_epsilon(self) -> Norm:
        if self.eps != 1e-3:
            raise ValueError(f"eps={self.eps} is not supported, only 0.001")
        return self


class Activation(Section):
    ignored = ("inplace",)

    type: Literal["SiLU", "Swish"]


class Layers(Section):
    widen_factor: _Factor = 1
    norm_cfg: Norm | None = None
    act_cfg: Activation | None = None


class ImageModel(Layers):
    ignored = ("norm_eval",)
    fixed: ClassVar[Mapping[str, Any]] = {
        "arch": "P5",
        "input_channels": 3,
        "out_indices": (2, 3, 4),
        "plugins": None,
    }

    type: Literal["YOLOv8CSPDarknet"]
    deepen_factor: _Factor = 1
    last_stage_out_channels: PositiveInt = 1024


class Backbone(Section):
    # The text tower is read from the checkpoint, whatever name the config has for it.
    ignored = ("text_model", "with_text_model")

    type: Literal["MultiModalYOLOBackbone"]
    image_model: ImageModel


class Block(Section):
    ignored = ("use_einsum", "guide_channels")
    fixed: ClassVar[Mapping[str, Any]] = {"expand_ratio": 0.5}

    type: Literal[
        "MaxSigmoidCSPLayerWithTwoConv",
        "EfficientCSPLayerWithTwoConv",
        "RepConvMaxSigmoidCSPLayerWithTwoConv",
        "RepMaxSigmoidCSPLayerWithTwoConv",
    ]
    with_scale: bool = False


class TextEnhancer(Section):
    ignored = ("use_einsum",)
    fixed: ClassVar[Mapping[str, Any]] = {"num_feats": 3}

    type: Literal["ImagePoolingAttentionModule"] = "ImagePoolingAttentionModule"
    embed_channels: PositiveInt = 256
    num_heads: PositiveInt = 8
    pool_size: int = Field(3, ge=1, le=32)
    with_scale: bool = False

    @model_validator(mode="after")
    def _whole_heads(self) -> TextEnhancer:
        if self.embed_channels % self.num_heads:
            raise ValueError("num_heads does not divide embed_channels")
        return self


class Neck(Layers):
    # The weights' shapes settle these.
    ignored = ("in_channels", "guide_channels")

    type: Literal["YOLOWorldPAFPN", "YOLOWorldDualPAFPN"]
    deepen_factor: _Factor = 1
    out_channels: _Levels
    embed_channels: _Levels
    num_heads: _Levels
    num_csp_blocks: PositiveInt = 3
    block_cfg: Block
    text_enhancder: TextEnhancer = Field(default_factory=TextEnhancer)  # upstream's spelling


class HeadModule(Layers):
    ignored = ("use_einsum", "num_guide")
    fixed: ClassVar[Mapping[str, Any]] = {"featmap_strides": STRIDES, "num_base_priors": 1}

    type: Literal["YOLOWorldHeadModule", "YOLOWorldSegHeadModule", "RepYOLOWorldHeadModule"]
    in_channels: _Levels
    num_classes: PositiveInt
    embed_dims: PositiveInt
    reg_max: PositiveInt = 16
    use_bn_head: bool = False
    mask_channels: PositiveInt = 32
    proto_channels: PositiveInt = 256


class Priors(Section):
    fixed: ClassVar[Mapping[str, Any]] = {
        "type": "MlvlPointGenerator",
        "offset": 0.5,
        "strides": STRIDES,
    }


class Coder(Section):
    fixed: ClassVar[Mapping[str, Any]] = {"type": "DistancePointBBoxCoder"}


class Head(Section):
    ignored = ("mask_overlap", "world_size")

    type: Literal["YOLOWorldHead", "YOLOWorldSegHead", "YOLOv8Head"]
    head_module: HeadModule
    prior_generator: Priors | None = None
    bbox_coder: Coder | None = None


class Normalisation(Section):
    ignored = ("non_blocking", "batch_augments", "pad_size_divisor")

    type: Literal["YOLOWDetDataPreprocessor", "YOLOv5DetDataPreprocessor"] | None = None
    mean: tuple[float, float, float] = (0, 0, 0)
    std: tuple[_Divisor, _Divisor, _Divisor] = (255, 255, 255)
    bgr_to_rgb: bool = True


class Nms(Section):
    fixed: ClassVar[Mapping[str, Any]] = {"type": "nms", "class_agnostic": False}

    iou_threshold: _Share = 0.7


class TestConfig(Section):
    ignored = ("fast_test",)

    multi_label: bool = True
    nms_pre: int = 30000
    score_thr: float = Field(0.001, le=1)
    nms: Nms = Field(default_factory=Nms)
    max_per_img: int = Field(300, ge=1, le=100_000)
    mask_thr_binary: _Share = 0.5


class Detector(Section):
    ignored = (
        "num_train_classes",
        "num_test_classes",
        "num_prompts",
        "prompt_dim",
        "reparameterized",
    )
    fixed: ClassVar[Mapping[str, Any]] = {"mm_neck": True}

    type: Literal["YOLOWorldDetector", "SimpleYOLOWorldDetector"]
    data_preprocessor: Normalisation = Field(default_factory=Normalisation)
    backbone: Backbone
    neck: Neck
    bbox_head: Head
    test_cfg: TestConfig = Field(default_factory=TestConfig)
    embedding_path: str | None = None
    use_mlp_adapter: bool = False
