"""What a config says of the network, of pre-processing and of thresholds."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

from graphport.plugin import RequestError, note
from graphport_mmconfig import (
    ConfigOptions,
    flattened,
    read_section,
    require_agreement,
    select_config,
)
from graphport_torch import Checkpoint
from graphport_yolo_world._architecture import (
    IMAGE_PROMPTS,
    MATRIX_NECK,
    Architecture,
    MaskHead,
    Pooling,
    infer_architecture,
)
from graphport_yolo_world._config.bases import yolov8_base
from graphport_yolo_world._config.letterbox import Letterbox, pipeline_of
from graphport_yolo_world._config.sections import (
    Detector,
    Normalisation,
    TestConfig,
    without_scope,
)

_OWN_CONFIG = "Give this checkpoint's own config with --config, or none."


@dataclass(frozen=True)
class Settings:
    architecture: Architecture
    letterbox: Letterbox = field(default_factory=Letterbox)
    normalisation: Normalisation = field(default_factory=Normalisation)
    test: TestConfig = field(default_factory=TestConfig)
    #: Whether the config is that of a detector with no text tower, and where its embeddings are.
    simple: bool = False
    embedding_path: str | None = None
    #: False if the checkpoint's shapes are all that is known.
    configured: bool = True
    #: The classes that the config's data set spells out.
    classes: tuple[str, ...] = ()


def read_settings(checkpoint: Checkpoint, options: ConfigOptions) -> Settings:
    name = checkpoint.path.name
    origin = str(options.config or f"The config in {name}")
    config = select_config(options, checkpoint.config_text, name=origin, missing_base=yolov8_base)
    if config is None:
        if options.trust_config:
            raise RequestError(
                f"--trust-config does not apply: {name} has no config.", "Leave it out."
            )
        shown = infer_architecture(checkpoint.shapes, name)
        note(
            f"{name} has no config. Its shapes are those of {shown.variant}, and its own size is "
            "taken to be 640: give --size for weights that were tuned at 800 or 1280."
        )
        return Settings(shown, configured=False)

    model = _read_model(config, origin)
    trained_with = require_agreement(options, config, checkpoint.config_text, _trained_settings)
    stated, shown = _architecture(model), infer_architecture(checkpoint.shapes, name)
    if shown.contrast == "folded" and not options.config:
        # Reparameterizing changes the weights, and leaves the embedded config as it was.
        stated = replace(stated, contrast="folded", block=shown.block, adapter=False)
    return Settings(
        _reconciled(stated, shown, origin, name),
        read_section(Letterbox, pipeline_of(config) or {}, origin, "the test pipeline"),
        model.data_preprocessor,
        model.test_cfg,
        model.type == "SimpleYOLOWorldDetector",
        model.embedding_path,
        classes=_classes(config) or _classes(trained_with or {}),
    )


def _trained_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """The settings to compare with the checkpoint's config. Its shapes show the rest."""
    model = _read_model(config, "It")
    pooling = _architecture(model).pooling
    stated = {
        "model.data_preprocessor": model.data_preprocessor.model_dump(exclude={"type"}),
        "model.neck.text_enhancder": asdict(pooling) if pooling else {},
    }
    return flattened(stated)


def _classes(config: Mapping[str, Any]) -> tuple[str, ...]:
    dataset = config.get("test_dataloader") or config.get("val_dataloader")
    while isinstance(dataset, dict):
        match dataset.get("metainfo"):
            case {"classes": [*names]}:
                return tuple(map(str, names))
        dataset = dataset.get("dataset")
    return ()


def _read_model(config: Mapping[str, Any], origin: str) -> Detector:
    values = config.get("model")
    kind = without_scope(values.get("type")) if isinstance(values, dict) else "None"
    if kind == "YOLOWorldImageDetector":
        raise RequestError(f"{origin} {IMAGE_PROMPTS[0]}", IMAGE_PROMPTS[1])
    if "YOLOWorld" not in kind:
        raise RequestError(
            f"{origin} is not a YOLO-World config: its model's type is {kind}.", _OWN_CONFIG
        )
    model = read_section(Detector, values, origin, "model")
    if model.neck.block_cfg.type == "RepMaxSigmoidCSPLayerWithTwoConv":
        raise RequestError(f"{origin} {MATRIX_NECK[0]}", MATRIX_NECK[1])
    return model


def _width(channels: int, factor: float) -> int:
    return math.ceil(channels * factor / 8) * 8


def _count(number: int, factor: float) -> int:
    return max(round(number * factor), 1) if number > 1 else number


def _architecture(model: Detector) -> Architecture:
    backbone, neck, head = model.backbone.image_model, model.neck, model.bbox_head.head_module
    block, enhancer = neck.block_cfg, neck.text_enhancder
    efficient, folded_neck = block.type.startswith("Efficient"), block.type.startswith("Rep")
    finest = _width(head.in_channels[0], head.widen_factor)
    pooling = masks = None
    if neck.type == "YOLOWorldDualPAFPN":
        pooling = Pooling(
            enhancer.embed_channels, enhancer.num_heads, enhancer.pool_size, enhancer.with_scale
        )
    if head.type == "YOLOWorldSegHeadModule":
        hidden = max(finest // 4, head.mask_channels)
        masks = MaskHead(head.mask_channels, hidden, head.proto_channels)

    def per_level(numbers: tuple[int, ...]) -> tuple[int, ...]:
        return () if efficient else tuple(_count(n, neck.widen_factor) for n in numbers)

    stages = (64, 128, 256, 512, backbone.last_stage_out_channels)
    return Architecture(
        widths=tuple(_width(channels, backbone.widen_factor) for channels in stages),
        depths=tuple(_count(blocks, backbone.deepen_factor) for blocks in (3, 6, 6, 3)),
        neck_widths=tuple(_width(channels, neck.widen_factor) for channels in neck.out_channels),
        neck_depth=_count(neck.num_csp_blocks, neck.deepen_factor),
        block="efficient" if efficient else "folded" if folded_neck else "attention",
        attention_widths=per_level(neck.embed_channels),
        attention_heads=per_level(neck.num_heads),
        attention_scaled=block.with_scale and not (efficient or folded_neck),
        pooling=pooling,
        contrast="folded" if head.type.startswith("Rep") else "bn" if head.use_bn_head else "l2",
        text_width=head.embed_dims,
        box_hidden=max(16, finest // 4, 4 * head.reg_max),
        class_hidden=max(finest, head.num_classes),
        bins=head.reg_max,
        masks=masks,
        adapter=model.use_mlp_adapter,
    )


def _reconciled(stated: Architecture, shown: Architecture, origin: str, name: str) -> Architecture:
    """The config must describe these weights. It adds only what their shapes cannot show."""
    stated = replace(stated, own_prompts=shown.own_prompts)
    if stated.pooling and shown.pooling:
        pooling = replace(shown.pooling, heads=stated.pooling.heads, cells=stated.pooling.cells)
        shown = replace(shown, pooling=pooling)
    if stated.variant != shown.variant:
        raise RequestError(
            f"{origin} describes YOLO-World {stated.variant}, and {name} holds {shown.variant}.",
            _OWN_CONFIG,
        )
    for each in fields(Architecture):
        said, seen = getattr(stated, each.name), getattr(shown, each.name)
        if said != seen:
            raise RequestError(
                f"{origin} does not fit {name}: it has {each.name.replace('_', ' ')} {said}, "
                f"and the weights {seen}.",
                _OWN_CONFIG,
            )
    return stated
