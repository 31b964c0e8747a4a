"""The heads of mmdet whose scores or boxes take more steps than a coder describes.

Those steps are traced with the network.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from graphport_openmmlab._detectors.heads import LIMIT_OF_DELTAS, level_wise, levels_of, strides_of
from graphport_openmmlab._detectors.registry import HeadParts, register_head
from graphport_openmmlab._detectors.settings import coder_name, unsupported
from graphport_openmmlab._swaps.convolution import sigmoid_geometric_mean
from graphport_torch.tensors import grouped
from graphport_vision import Level, Voting

_MMDET = "mmdet.models.dense_heads"
#: Its sigmoid is 1 in float32.
_CERTAIN = 30.0


def _admitting(parts: HeadParts, arrange: Callable[[Any], Any], **rules: Any) -> HeadParts:
    assert parts.selection.admission
    admission = parts.selection.admission.model_copy(update=rules)
    return HeadParts(
        parts.decoding, parts.selection.model_copy(update={"admission": admission}), arrange
    )


def _require_coder(head: Any, name: str) -> None:
    if coder_name(head) != f"mmdet.{name}" or getattr(head.bbox_coder, "add_ctr_clamp", False):
        raise unsupported(f"coder {coder_name(head)}, as it is set", name)


def _clip_margin(head: Any, margin: int = 0) -> int | None:
    return margin if head.bbox_coder.clip_border else None


def _scaled(deltas: Tensor, coder: Any) -> Tensor:
    """[B, priors, 4, H, W]."""
    stds, means = (torch.tensor(each).float().view(4, 1, 1) for each in (coder.stds, coder.means))
    return grouped(deltas, 4) * stds + means


def _sizes(level: Level) -> Tensor:
    """Of each prior: [priors, 2, 1, 1]."""
    return torch.tensor(level.priors)[:, 2:, None, None]


@register_head(f"{_MMDET}.tood_head.TOODHead")
def _tood(head: Any, outputs: Any) -> HeadParts:
    levels = levels_of(head.prior_generator, units=strides_of(head))
    return level_wise(head, levels, coder="corners", activation="none")


def describe_clamped(head: Any, **common: Any) -> HeadParts:
    """YOLOF's coder limits the centre's shift in pixels, and the size from above."""
    levels, coder = levels_of(head.prior_generator), head.bbox_coder

    def clamped(deltas: Tensor, level: Level) -> Tensor:
        values, reach = _scaled(deltas, coder), coder.ctr_clamp / _sizes(level)
        shift = torch.max(torch.min(values[:, :, :2], reach), -reach)
        return torch.cat([shift, values[:, :, 2:].clamp(max=LIMIT_OF_DELTAS)], 2).flatten(1, 2)

    parts = level_wise(head, levels, coder="log-size", **common)
    return replace(parts, arrange=lambda o: parts.arrange([o[0], map(clamped, o[1], levels)]))


@register_head(f"{_MMDET}.paa_head.PAAHead")
def _paa(head: Any, outputs: Any) -> HeadParts:
    _require_coder(head, "DeltaXYWHBBoxCoder")
    coder = head.bbox_coder
    deltas = {"means": coder.means, "stds": coder.stds, "log_limit": LIMIT_OF_DELTAS}
    levels, margin = levels_of(head.prior_generator), _clip_margin(head)
    parts = level_wise(
        head, levels, coder="log-size", activation="none", clip_margin=margin, **deltas
    )

    def scores(classes: Tensor, overlaps: Tensor) -> Tensor:
        both = grouped(classes, head.num_classes), grouped(overlaps, 1)
        return sigmoid_geometric_mean(*both).flatten(1, 2)

    def arrange(outputs: Any) -> Sequence[Tensor]:
        return parts.arrange([map(scores, outputs[0], outputs[2]), outputs[1]])

    paa = _admitting(parts, arrange, limit_boxes=True, drop_empty_boxes=False)
    voting = Voting(variance=0.025, least_overlap=0.01) if head.with_score_voting else None
    return replace(paa, selection=paa.selection.model_copy(update={"voting": voting}))


class _Unmasked(nn.Conv2d):
    def forward(self, features: Tensor, mask: Tensor | None = None) -> Tensor:
        return super().forward(features)


def unmask(head: nn.Module) -> None:
    """mmcv's MaskedConv2d only saves work, at cells that are dropped. It runs on no CPU."""
    for layer in head.modules():
        if type(layer).__name__ == "MaskedConv2d":
            layer.__class__ = _Unmasked


@register_head(f"{_MMDET}.guided_anchor_head.GuidedAnchorHead")
def _guided_anchors(head: Any, outputs: Any) -> HeadParts:
    """Each cell shapes its own anchor, and counts only if an object is likely to be there."""
    _require_coder(head, "DeltaXYWHBBoxCoder")
    levels = levels_of(head.square_anchor_generator, factors=True)
    parts = level_wise(head, levels, coder="log-size", clip_margin=_clip_margin(head), abrupt=True)
    shaper, widest = head.anchor_coder, -torch.tensor(1e-6).log().item()

    def from_the_square(deltas: Tensor, shapes: Tensor) -> Tensor:
        anchor = _scaled(torch.cat([shapes * 0, shapes], 1), shaper)
        box, growth = _scaled(deltas, head.bbox_coder), anchor[:, :, 2:].clamp(-widest, widest)
        shift = anchor[:, :, :2] + box[:, :, :2] * growth.exp()
        size = growth + box[:, :, 2:].clamp(-LIMIT_OF_DELTAS, LIMIT_OF_DELTAS)
        return torch.cat([shift, size], 2).flatten(1, 2)

    def arrange(outputs: Any) -> Sequence[Tensor]:
        scores, deltas, shapes, places = outputs
        counted = [(each.sigmoid() >= head.loc_filter_thr).float() for each in places]
        factors = [(2 * each - 1) * _CERTAIN for each in counted]
        return parts.arrange([scores, map(from_the_square, deltas, shapes), factors])

    rules = {"before_factor": False, "factor_threshold": 0.5, "drop_empty_boxes": False}
    return _admitting(parts, arrange, limit_boxes=True, **rules)


@register_head(f"{_MMDET}.sabl_retina_head.SABLRetinaHead")
def _side_aware(head: Any, outputs: Any) -> HeadParts:
    """Each side lies in one of a row of buckets. How sure that choice is, weighs the score."""
    _require_coder(head, "BucketingBBoxCoder")
    coder, count = head.bbox_coder, head.side_num
    levels = levels_of(head.square_anchor_generator, factors=True)
    parts = level_wise(head, levels, clip_margin=_clip_margin(head, 1), abrupt=True)

    def maps(scores: Tensor, boxes: tuple[Tensor, Tensor]) -> list[Tensor]:
        probabilities, offsets = grouped(boxes[0], count).softmax(2), grouped(boxes[1], count)
        best, buckets = probabilities.topk(2, 2)
        inwards = buckets[:, :, 0] + 0.5
        # The sides come as left, right, top and bottom, and an offset goes left or up.
        moves = offsets.gather(2, buckets[:, :, :1])[:, :, 0] * torch.tensor([1, -1] * 2).view(
            4, 1, 1
        )
        distances = coder.scale_factor * (0.5 - (inwards - moves) / coder.num_buckets)
        adjoining = ((buckets[:, :, 0] - buckets[:, :, 1]).float().abs() < 1.5).float()
        confidence = (best[:, :, 0] + best[:, :, 1] * adjoining).mean(1, keepdim=True)
        return [
            scores,
            distances[:, [0, 2, 1, 3]],
            (confidence / (1 - confidence).clamp(min=1e-9)).log(),
        ]

    return replace(parts, arrange=lambda o: [each for level in map(maps, *o) for each in level])
