"""Two-stage and cascade detectors, with or without masks."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from graphport.plugin import RequestError, note
from graphport_openmmlab._detectors import settings
from graphport_openmmlab._detectors.two_stage.network import (
    TwoStage,
    glides,
    is_oriented,
    stages_of,
)
from graphport_openmmlab._detectors.two_stage.reference import trace
from graphport_openmmlab._parts import Built, Parts, require_known
from graphport_vision import Decoding, Detector, MaskDecoding, Proposals, Rotation, Rows, Selection

_UPRIGHT, _ROTATED = "DeltaXYWHBBoxCoder", ("DeltaXYWHTHBBoxCoder", "DeltaXYWHTRBBoxCoder")
_HEADS = ("StandardRoIHead", "CascadeRoIHead", "HybridTaskCascadeRoIHead")
#: For each method of a RoI head, the classes whose version the network repeats or calls.
_ROI_METHODS = {
    "predict": ("BaseRoIHead", "HybridTaskCascadeRoIHead"),
    "predict_bbox": (*_HEADS, "GVRatioRoIHead"),
    "predict_mask": _HEADS,
    "_bbox_forward": (*_HEADS, "DoubleHeadRoIHead", "GVRatioRoIHead"),
    "_mask_forward": _HEADS,
}


def describe(built: Built) -> Parts:
    detector = describe_stages(built, built.model)
    return Parts(
        task="rotated-detection" if detector.decoding.rotation else "detection",
        network=TwoStage(built.model, detector),
        outputs=detector.decoding.maps,
        description=detector.as_json(),
        reference=partial(trace, built, detector),
        class_count=detector.decoding.classes,
    )


def describe_stages(built: Built, model: Any) -> Detector:
    _require_supported(model)
    own, last = model.roi_head.test_cfg, stages_of(model.roi_head.bbox_head)[-1]
    rotated = last.bbox_coder.encode_size == 5 or glides(last)
    kind = "nms_rotated" if rotated else "nms"
    rule = Selection(
        score_threshold=own.score_thr,
        max_detections=settings.detection_limit(own),
        **settings.suppression(own, kind, soft=not model.with_mask),
    )
    masks = None
    if model.with_mask:
        if own.mask_thr_binary < 0:
            raise settings.unsupported("negative mask_thr_binary", "a threshold from 0 to 1")
        masks = MaskDecoding(kind="box", threshold=own.mask_thr_binary)
    rule = settings.with_builtin_nms(rule, built, is_final=model.with_mask)
    if rotated and hasattr(last.bbox_coder, "proj_xy"):
        note("The boxes' centres are kept inside the padded input, and not inside the image.")
    elif glides(last):
        note("Boxes are kept inside the padded input before their corners glide, not the image.")
    elif not rotated and last.bbox_coder.clip_border:
        rule = settings.clipped_in_two_steps(built, rule)
    rows = Rows(proposals=_proposals(model), pairs=True, kept=("masks",) * model.with_mask)
    rotation = Rotation() if rotated else None
    if glides(last):
        rotation = Rotation(longer_side_first=True, lowest=-math.pi / 2)
    return Detector(
        preprocess=built.pipeline.preprocess,
        size_rule=settings.size_rule(built, 32),
        decoding=Decoding(rows=rows, classes=last.num_classes, masks=masks, rotation=rotation),
        selection=rule,
    )


def _require_supported(model: Any) -> None:
    if not model.with_rpn:
        raise RequestError(
            f"This {type(model).__name__} takes its proposals from a file.",
            "Use a model with an rpn_head.",
        )
    rpn, head = model.rpn_head, model.roi_head
    for method, known in (("predict_by_feat", "BaseDenseHead"), ("predict", "BaseDenseHead")):
        require_known(rpn, method, [known])
    require_known(rpn, "_predict_by_feat_single", ["RPNHead"])
    require_known(rpn, "_bbox_post_process", ["OrientedRPNHead" if is_oriented(rpn) else "RPNHead"])
    for method, classes in _ROI_METHODS.items():
        if model.with_mask or "mask" not in method:
            require_known(head, method, classes)
    for each in stages_of(head.bbox_head):
        for method in ("predict_by_feat", "_predict_by_feat_single"):
            require_known(each, method, ["BBoxHead", "GVBBoxHead"])
        if not glides(each):
            require_known(each, "regress_by_class", ["BBoxHead"])
        if glides(each) and not (each.reg_class_agnostic and each.predict_box_type == "rbox"):
            raise settings.unsupported(
                "kind of gliding box", "reg_class_agnostic=True with predict_box_type='rbox'"
            )
    for each in stages_of(head.mask_head) if model.with_mask else ():
        for method in ("predict_by_feat", "_predict_by_feat_single"):
            require_known(each, method, ["FCNMaskHead"])
    require_known(rpn.bbox_coder, "decode", (_UPRIGHT, "MidpointOffsetCoder"))
    if is_oriented(rpn) and rpn.bbox_coder.angle_version != "le90":
        raise settings.unsupported(f"angle_version {rpn.bbox_coder.angle_version}", "le90")
    for each in stages_of(head.bbox_head):
        require_known(each.bbox_coder, "decode", (_UPRIGHT, *_ROTATED * (not model.with_mask)))
    settings.require_settings(rpn.test_cfg and head.test_cfg)
    if min(rpn.test_cfg.get("nms_pre", -1), rpn.test_cfg.get("max_per_img", -1)) <= 0:
        raise settings.unsupported(
            "unlimited number of proposals", "nms_pre and max_per_img above 0"
        )


def _proposals(model: Any) -> Proposals:
    own, extractors = model.rpn_head.test_cfg, stages_of(model.roi_head.bbox_roi_extractor)
    layers = extractors[0].roi_layers
    finest = getattr(extractors[0], "finest_scale", None)
    # With no fixed ratio, a bin takes one more sample for each cell that it grows by.
    adaptive = getattr(layers[0], "sampling_ratio", 1) <= 0
    return Proposals(
        levels=model.rpn_head.prior_generator.num_levels,
        iou_threshold=settings.iou_threshold(own),
        limit=own.nms_pre,
        smallest_side=own.get("min_bbox_size", -1),
        poolings=len(extractors),
        side_step=round(layers[0].output_size[0] / layers[0].spatial_scale) if adaptive else None,
        size_steps=tuple(finest * 2**level for level in range(1, len(layers))) if finest else (),
    )
