"""The heads of mmdet and mmyolo, each put together from priors, a coder and selection rules."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from graphport_openmmlab._detectors.registry import HeadParts, register_head
from graphport_openmmlab._detectors.settings import coder_name, selection, unsupported
from graphport_torch.tensors import grouped
from graphport_vision import Admission, Decoding, Level, Selection

_MMDET = "mmdet.models.dense_heads"
LIMIT_OF_DELTAS = abs(math.log(16 / 1000))


def levels_of(
    generator: Any, *, units: Sequence[float] | None = None, factors: bool = False
) -> tuple[Level, ...]:
    """Ask the generator for the priors of a few cells. ``units`` replace their sizes."""
    grids = generator.grid_priors([(2, 2)] * generator.num_levels, device="cpu")
    levels = []
    for index, (grid, (stride, vertical)) in enumerate(zip(grids, generator.strides, strict=True)):
        cells = torch.as_tensor(getattr(grid, "tensor", grid)).reshape(4, -1, grid.shape[-1])
        if stride != vertical or not torch.allclose(cells[3, :, :2], cells[0, :, :2] + stride):
            raise unsupported(type(generator).__name__, "priors on a square grid")
        rotated, low, high = cells.shape[2] == 5, cells[0, :, :2], cells[0, :, -2:]
        sizes = torch.full_like(low, units[index]) if units else high - low
        priors = cells[0, :, :4] if rotated else torch.cat([(low + high) / 2, sizes], 1)
        levels.append(
            Level(
                stride=stride,
                priors=priors.tolist(),
                angles=cells[0, :, 4].tolist() if rotated else (),
                scores=f"class_map_{stride}",
                boxes=f"box_map_{stride}",
                factors=f"factor_map_{stride}" if factors else None,
            )
        )
    return tuple(levels)


def strides_of(head: Any) -> list[int]:
    return [stride for stride, _ in head.prior_generator.strides]


def _candidate_limit(head: Any, default: int = -1) -> int | None:
    limit = head.test_cfg.get("nms_pre", default)
    return int(limit) if limit > 0 else None


def level_wise(head: Any, levels: tuple[Level, ...], **decoding: Any) -> HeadParts:
    """mmdet's usual way: the best class scores of each level, and then any centredness."""
    if getattr(head.loss_cls, "custom_cls_channels", False):
        raise unsupported(f"scores from {type(head.loss_cls).__name__}", "sigmoid and softmax")
    activation = "sigmoid" if head.use_sigmoid_cls else "softmax"
    admission = Admission(before_factor=True, limit=_candidate_limit(head), limit_per_level=True)
    described = {
        "levels": levels,
        "classes": head.num_classes,
        "activation": activation,
        **decoding,
    }
    described["keep_factors"] = levels[0].factors is not None
    kind = "nms_rotated" if "rotation" in decoding else "nms"
    return HeadParts(Decoding.model_validate(described), selection(head.test_cfg, admission, kind))


@register_head(f"{_MMDET}.base_dense_head.BaseDenseHead")
def describe_dense(head: Any, outputs: Any) -> HeadParts:
    coder, name = head.bbox_coder, coder_name(head)
    common = {"clip_margin": 0 if getattr(coder, "clip_border", True) else None}
    factors = len(outputs) == 3
    if name == "mmrotate.DeltaXYWHTRBBoxCoder" and not factors:
        from graphport_openmmlab._detectors.rotated_heads import describe_anchored

        return describe_anchored(head)
    if name == "mmdet.DistancePointBBoxCoder":
        levels = levels_of(head.prior_generator, units=[1] * len(outputs[0]), factors=factors)
        return level_wise(head, levels, **common)
    levels = levels_of(head.prior_generator, factors=factors)
    if name == "mmdet.DeltaXYWHBBoxCoder" and not coder.add_ctr_clamp:
        deltas = {"means": coder.means, "stds": coder.stds, "log_limit": LIMIT_OF_DELTAS}
        return level_wise(head, levels, coder="log-size", **deltas, **common)
    if name == "mmdet.DeltaXYWHBBoxCoder" and not factors:
        from graphport_openmmlab._detectors.decoding_heads import describe_clamped

        return describe_clamped(head, **common)
    if name == "mmdet.TBLRBBoxCoder" and isinstance(coder.normalizer, float):
        parts = level_wise(head, levels, stds=(coder.normalizer,) * 4, **common)

        def left_first(outputs: Any) -> Sequence[Any]:
            boxes = [grouped(each, 4)[:, :, [2, 0, 3, 1]].flatten(1, 2) for each in outputs[1]]
            return parts.arrange([outputs[0], boxes, *outputs[2:]])

        return HeadParts(parts.decoding, parts.selection, left_first)
    raise unsupported(
        f"coder {name}, as it is set",
        "DistancePointBBoxCoder, DeltaXYWHBBoxCoder and TBLRBBoxCoder",
    )


@register_head(f"{_MMDET}.gfl_head.GFLHead")
def _gfl(head: Any, outputs: Any) -> HeadParts:
    levels = levels_of(head.prior_generator, units=strides_of(head))
    clip_margin = 0 if head.bbox_coder.clip_border else None
    return level_wise(head, levels, bins=head.reg_max + 1, clip_margin=clip_margin)


@register_head(f"{_MMDET}.fovea_head.FoveaHead")
def _fovea(head: Any, outputs: Any) -> HeadParts:
    levels = levels_of(head.prior_generator, units=head.base_edge_list)
    return level_wise(head, levels, coder="log-distance", clip_margin=1)


@register_head(f"{_MMDET}.reppoints_head.RepPointsHead")
def _reppoints(head: Any, outputs: Any) -> HeadParts:
    levels = levels_of(head.prior_generator, units=head.point_strides)
    return level_wise(head, levels, stds=(-1, -1, 1, 1), clip_margin=0)  # corners, not distances


@register_head(f"{_MMDET}.yolo_head.YOLOV3Head")
def _yolov3(head: Any, outputs: Any) -> HeadParts:
    if coder_name(head) != "mmdet.YOLOBBoxCoder":
        raise unsupported(f"coder {coder_name(head)}", "YOLOBBoxCoder")
    decoding = Decoding(
        levels=levels_of(head.prior_generator, factors=True),
        classes=head.num_classes,
        coder="yolov3",
        keep_factors=True,
    )
    least = head.test_cfg.get("conf_thr", -1)
    admission = Admission(
        factor_threshold=least if least > 0 else None,
        before_factor=True,
        limit=_candidate_limit(head),
    )

    def split(outputs: Any) -> Sequence[Any]:
        by_prior = [grouped(each, head.num_attrib) for each in outputs[0]]
        return [
            each[:, :, part].flatten(1, 2)
            for each in by_prior
            for part in (slice(5, None), slice(4), slice(4, 5))
        ]

    return HeadParts(decoding, selection(head.test_cfg, admission), split)


@register_head(f"{_MMDET}.yolox_head.YOLOXHead")
def _yolox(head: Any, outputs: Any) -> HeadParts:
    levels = levels_of(head.prior_generator, units=strides_of(head), factors=True)
    rule = selection(head.test_cfg, Admission(best_class_only=True), score_inclusive=True)
    return HeadParts(Decoding(levels=levels, classes=head.num_classes, coder="log-size"), rule)


@register_head(f"{_MMDET}.centernet_head.CenterNetHead")
def _centernet(head: Any, outputs: Any) -> HeadParts:
    stride = 4  # checked with every head's strides
    level = Level(
        stride=stride, priors=((0, 0, stride, stride),), scores="heat_map", boxes="box_map"
    )
    decoding = Decoding(levels=(level,), classes=head.num_classes, activation="none", coder="size")
    settings = head.test_cfg
    admission = Admission(peak_window=settings.local_maximum_kernel, limit=settings.topk)
    rule = Selection(
        score_threshold=0, admission=admission, iou_threshold=1, max_detections=settings.topk
    )
    return HeadParts(
        decoding, rule, lambda maps: [maps[0][0], torch.cat([maps[2][0], maps[1][0]], 1)]
    )


@register_head("mmyolo.models.dense_heads.yolov5_head.YOLOv5Head")
def describe_mmyolo(head: Any, outputs: Any) -> HeadParts:
    """Every detection head of mmyolo derives from this one."""
    coders = {
        "mmyolo.YOLOv5BBoxCoder": ("yolov5", None),
        "mmyolo.YOLOXBBoxCoder": ("log-size", head.featmap_strides),
        "mmyolo.DistancePointBBoxCoder": ("distance", head.featmap_strides),
    }
    if coder_name(head) not in coders:
        raise unsupported(f"coder {coder_name(head)}", ", ".join(coders))
    coder, units = coders[coder_name(head)]
    levels = levels_of(head.prior_generator, units=units, factors=len(outputs) == 3)
    decoding = Decoding.model_validate(
        {"levels": levels, "classes": head.num_classes, "coder": coder}
    )
    every_class = head.test_cfg.get("multi_label", True) and head.num_classes > 1
    admission = Admission(best_class_only=not every_class, limit=_candidate_limit(head, 100_000))
    return HeadParts(decoding, selection(head.test_cfg, admission, clip_to_image=True))
