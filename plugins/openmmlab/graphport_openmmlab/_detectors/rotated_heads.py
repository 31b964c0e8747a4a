"""The one-stage heads of mmrotate."""

from __future__ import annotations

import math
from typing import Any

import torch

from graphport_openmmlab._detectors.heads import LIMIT_OF_DELTAS, level_wise, levels_of
from graphport_openmmlab._detectors.registry import HeadParts, register_head
from graphport_openmmlab._detectors.settings import coder_name, unsupported
from graphport_vision import Level, Rotation

_LOWEST_ANGLES = {"oc": None, "le90": -math.pi / 2, "le135": -math.pi / 4}
_TALL_PRIORS = {"le90": -math.pi / 2, "le135": math.pi / 2}


def describe_anchored(head: Any) -> HeadParts:
    """A head of mmdet's, with mmrotate's anchors and deltas."""
    coder = head.bbox_coder
    if coder.add_ctr_clamp:
        raise unsupported("coder with add_ctr_clamp", "one without")
    unit = coder.norm_factor * math.pi if coder.norm_factor else 1
    rotation = Rotation(
        scale=coder.stds[4] * unit,
        shift=coder.means[4] * unit,
        along_prior=coder.proj_xy,
        longer_side_first=coder.edge_swap,
        lowest=_LOWEST_ANGLES[coder.angle_version],
    )
    deltas = {"means": coder.means[:4], "stds": coder.stds[:4], "log_limit": LIMIT_OF_DELTAS}
    generator = head.prior_generator
    levels = levels_of(generator)
    if tall := _TALL_PRIORS.get(getattr(generator, "angle_version", "")):
        rotation = rotation.model_copy(update={"tall_prior": tall})
        levels = tuple(
            Level.model_validate({**dict(level), "corners": anchors.tolist()})
            for level, anchors in zip(levels, generator.base_anchors, strict=True)
        )
    return level_wise(head, levels, coder="log-size", rotation=rotation, clip_margin=1, **deltas)


@register_head("mmrotate.models.dense_heads.rotated_rtmdet_head.RotatedRTMDetHead")
def _rtmdet(head: Any, outputs: Any) -> HeadParts:
    names = coder_name(head), type(head.angle_coder).__name__
    if names != ("mmrotate.DistanceAnglePointCoder", "PseudoAngleCoder"):
        raise unsupported(" with ".join(names), "DistanceAnglePointCoder with PseudoAngleCoder")
    levels = levels_of(head.prior_generator, units=[1] * len(outputs[0]))
    rotation = Rotation(lowest=_LOWEST_ANGLES[head.bbox_coder.angle_version])
    parts = level_wise(head, levels, rotation=rotation)

    def with_angles(outputs: Any) -> Any:
        boxes = [torch.cat(pair, 1) for pair in zip(*outputs[1:], strict=True)]
        return parts.arrange([outputs[0], boxes])

    return HeadParts(parts.decoding, parts.selection, with_angles)
