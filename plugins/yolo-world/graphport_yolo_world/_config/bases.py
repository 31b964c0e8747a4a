"""Stand-ins for the YOLOv8 configs that YOLO-World's inherit from.

They live in a git submodule, which a plain clone or an archive leaves empty.
"""

from __future__ import annotations

import re
from typing import Any

from graphport.plugin import note

_NAME = re.compile(r"yolov8_([nsmlx])(?:_mask-refine)?_syncbn_fast_8xb16-500e_coco\.py")
# Depth factor, width factor and the last stage's channels.
_SCALES = {
    "n": (0.33, 0.25, 1024),
    "s": (0.33, 0.5, 1024),
    "m": (0.67, 0.75, 768),
    "l": (1.0, 1.0, 512),
    "x": (1.0, 1.25, 512),
}
# Configs read these to set up training, so they must exist. What they hold changes nothing here.
_TRAINING_NUMBERS = (
    "affine_scale max_aspect_ratio val_interval_stage2 min_area_ratio mixup_prob copypaste_prob "
    "use_mask2refine base_lr max_epochs close_mosaic_epochs weight_decay lr_factor"
)
_TRAINING_PIPELINES = (
    "pre_transform last_transform albu_train_transforms mosaic_affine_transform train_pipeline "
    "train_pipeline_stage2"
)
_LONGEST_PIPELINE = 11


def yolov8_base(written: str) -> dict[str, Any] | None:
    match = _NAME.fullmatch(re.split(r"[\\/]", written)[-1])
    if not match:
        return None
    note(f"The config's base {match[0]} is missing, so graphport's built-in version of it is used.")
    depth, width, last = _SCALES[match[1]]
    levels = [256, 512, last]
    layers = {
        "widen_factor": width,
        "norm_cfg": {"type": "BN", "momentum": 0.03, "eps": 0.001},
        "act_cfg": {"type": "SiLU", "inplace": True},
    }
    model = {
        "type": "YOLODetector",
        "data_preprocessor": {
            "type": "YOLOv5DetDataPreprocessor",
            "mean": [0.0] * 3,
            "std": [255.0] * 3,
            "bgr_to_rgb": True,
        },
        "backbone": {
            "type": "YOLOv8CSPDarknet",
            "arch": "P5",
            "last_stage_out_channels": last,
            "deepen_factor": depth,
            **layers,
        },
        "neck": {
            "type": "YOLOv8PAFPN",
            "in_channels": levels,
            "out_channels": levels,
            "num_csp_blocks": 3,
            "deepen_factor": depth,
            **layers,
        },
        "bbox_head": {
            "type": "YOLOv8Head",
            "head_module": {
                "type": "YOLOv8HeadModule",
                "num_classes": 80,
                "in_channels": levels,
                "reg_max": 16,
                "featmap_strides": [8, 16, 32],
                **layers,
            },
        },
        "train_cfg": {"assigner": {}},
        "test_cfg": {
            "multi_label": True,
            "nms_pre": 30000,
            "score_thr": 0.001,
            "nms": {"type": "nms", "iou_threshold": 0.7},
            "max_per_img": 300,
        },
    }
    scale = (640, 640)
    return {
        **dict.fromkeys(_TRAINING_NUMBERS.split(), 1),
        **{
            name: [{"type": "training"}] * _LONGEST_PIPELINE for name in _TRAINING_PIPELINES.split()
        },
        "model": model,
        "model_test_cfg": model["test_cfg"],
        "deepen_factor": depth,
        "widen_factor": width,
        "last_stage_out_channels": last,
        "norm_cfg": layers["norm_cfg"],
        "num_classes": 80,
        "strides": [8, 16, 32],
        "img_scale": scale,
        "backend_args": None,
        "test_pipeline": [
            {"type": "LoadImageFromFile", "backend_args": None},
            {"type": "YOLOv5KeepRatioResize", "scale": scale},
            {
                "type": "LetterResize",
                "scale": scale,
                "allow_scale_up": False,
                "pad_val": {"img": 114},
            },
            {"type": "LoadAnnotations", "with_bbox": True},
            {"type": "mmdet.PackDetInputs"},
        ],
    }
