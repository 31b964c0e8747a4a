"""Steps of a traced network whose shapes never follow the data, whatever the batch.

Those for NMS need torchvision.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from graphport_vision import Selection

__all__ = [
    "as_rows",
    "far_corner",
    "gather_rows",
    "grouped",
    "masked_indices",
    "nms_indices",
    "nms_mask",
    "one_hot",
    "padded_top_k",
    "positions",
]


def positions(x: Tensor, axis: int) -> Tensor:
    """0, 1, 2 and so on along an ``axis`` of ``x``, which stays dynamic in a trace."""
    return torch.arange(x.shape[axis], dtype=torch.int64)


def grouped(maps: Tensor, size: int) -> Tensor:
    """The channels of ``maps`` in groups of that ``size``. torch 2.0 cannot export unflatten."""
    batch, channels, height, width = maps.shape
    return maps.reshape(batch, int(channels) // size, size, height, width)


def as_rows(maps: Tensor, width: int) -> Tensor:
    """``maps`` [B, priors x ``width``, H, W] as [B, H x W x priors, width]."""
    return maps.permute(0, 2, 3, 1).reshape(maps.shape[0], -1, width)


def far_corner(images: Tensor) -> Tensor:
    """The (width, height, width, height) of ``images``."""
    height, width = (torch.ones(1) * images.shape[axis] for axis in (2, 3))
    return torch.cat([width, height, width, height])


def gather_rows(values: Tensor, indices: Tensor) -> Tensor:
    """Rows [B, K, D] of ``values`` [B, N, D], at the ``indices`` [B, K]."""
    first = positions(values, 0)[:, None] * values.shape[1]
    return functional.embedding(indices + first, values.flatten(0, 1))


def padded_top_k(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Of ``scores`` [B, N] from 0 up, the ``count`` highest and their indices. Past N: -1 and 0."""
    values, indices = functional.pad(scores, (0, count), value=-1.0).topk(count, 1)
    return values, indices * (values >= 0).long()


def one_hot(labels: Tensor, classes: int) -> Tensor:
    """``labels`` as floats, with a further axis for so many ``classes``."""
    return (labels.unsqueeze(-1) == torch.arange(classes)).float()


def masked_indices(indices: Tensor, valid: Tensor) -> Tensor:
    """The ``indices`` as int32, with -1 for those that are not ``valid``."""
    return ((indices + 1) * valid.long() - 1).int()


def nms_mask(boxes: Tensor, members: Tensor, iou_threshold: float, limit: int, form: str) -> Tensor:
    """Greedy NMS over ``boxes`` [B, N, 4] that come best first: 1 for those that it keeps, else 0.

    ``members`` [B, groups, N] is 1 for the group in which a box competes, if in any. Of a group's
    survivors, those after the first ``limit`` may be left out. ``iou_threshold`` and ``form`` are
    as in ``Selection``.
    """
    if form == "plain":
        return _plain_nms_mask(boxes, members, iou_threshold)
    count = int(members.shape[2])
    boxes = boxes.reshape(-1, count, 4)  # OpenVINO must be able to tell these lengths
    # Ranks, so that each runtime orders equal scores in the same way.
    ranks = members * (count - positions(members, 2)).float()
    if getattr(getattr(torch, "compiler", None), "is_exporting", bool)():
        return _captured_nms_mask(boxes, ranks, iou_threshold)
    chosen = _OnnxNms.apply(boxes, ranks, float(iou_threshold), int(limit))
    flat = chosen[:, 0] * count + chosen[:, 2] + 1
    flat = torch.cat([flat, flat.new_zeros(1)])  # never empty; place 0 is dropped again
    marks = torch.zeros(members.shape[0] * count + 1).scatter(
        0, flat, torch.ones_like(flat).float()
    )
    return marks[1:].reshape(-1, count)


def nms_indices(boxes: Tensor, members: Tensor, rule: Selection) -> tuple[Tensor, Tensor]:
    """The indices [B, K] of the ``boxes`` that NMS keeps: padded with -1, and padded with 0.

    ``members`` is as for ``nms_mask``, and ``rule`` has the settings.
    """
    most = rule.max_detections
    kept = nms_mask(boxes, members, rule.iou_threshold, most, rule.form)
    ranks, rows = padded_top_k(kept * (kept.shape[1] - positions(kept, 1)).float(), most)
    return masked_indices(rows, ranks > 0), rows


def _captured_nms_mask(boxes: Tensor, ranks: Tensor, iou_threshold: float) -> Tensor:
    """For torch.export, whose NMS takes one list. Images and groups are moved apart in that."""
    from torchvision.ops import nms

    best, groups = ranks.max(1)
    images = positions(boxes, 0)[:, None].expand_as(groups)
    shifts = torch.stack([groups, images] * 2, 2) * (boxes.abs().max() * 2 + 1)
    entering = best > 0
    kept = nms(
        ((boxes + shifts) * entering[..., None]).flatten(0, 1), best.flatten(), iou_threshold
    )
    marks = torch.zeros_like(best).flatten().scatter(0, kept, 1.0)
    return marks.reshape(best.shape) * entering


def _plain_nms_mask(boxes: Tensor, members: Tensor, iou_threshold: float) -> Tensor:
    x1, y1, x2, y2 = (boxes[..., side] for side in range(4))

    def shared_length(low: Tensor, high: Tensor) -> Tensor:
        return (
            torch.min(high[..., None], high[:, None]) - torch.max(low[..., None], low[:, None])
        ).relu()

    intersection, areas = shared_length(x1, x2) * shared_length(y1, y2), (x2 - x1) * (y2 - y1)
    overlapping = intersection > iou_threshold * (areas[..., None] + areas[:, None] - intersection)
    # From the data, or a compiler would store N x N constants.
    ranks = members.sum(1) * (positions(boxes, 1) + 1).float()
    marks = (overlapping & (ranks[..., None] < ranks[:, None])).float() * (
        members.transpose(1, 2) @ members
    )
    kept: Tensor = torch.jit.script_if_tracing(_iterate_nms)(members.sum(1, keepdim=True), marks)
    return kept[:, 0]


def _iterate_nms(entering: Tensor, marks: Tensor) -> Tensor:
    """Each round keeps what no kept box marks. After n rounds the first n boxes are final."""
    kept, changed = entering, entering.sum() > 0
    while bool(changed):
        unsuppressed = entering * (torch.matmul(kept, marks) < 0.5).float()
        kept, changed = unsuppressed, (unsuppressed - kept).abs().sum() > 0
    return kept


class _OnnxNms(torch.autograd.Function):
    """ONNX's NonMaxSuppression on the scores above 0: (image, group, box) for each survivor."""

    @staticmethod
    def forward(_: Any, boxes: Tensor, scores: Tensor, iou_threshold: float, limit: int) -> Tensor:
        from torchvision.ops import nms

        rows = [np.zeros((0, 3), np.int64)]
        # In numpy, since the exporter fails on a loop that a trace has recorded in here.
        corners, ranks = boxes.numpy(force=True), scores.numpy(force=True)
        for image, group in np.argwhere(ranks.max(2) > 0):
            entering = np.flatnonzero(ranks[image, group] > 0)
            given = (corners[image, entering], ranks[image, group, entering])
            order = nms(*map(torch.from_numpy, given), iou_threshold).numpy()
            rows += [np.array([[image, group, box]]) for box in entering[order[:limit]]]
        return torch.from_numpy(np.concatenate(rows))

    @staticmethod
    def symbolic(graph: Any, boxes: Any, scores: Any, iou_threshold: float, limit: int) -> Any:
        settings = (
            graph.op("Constant", value_t=torch.tensor([v])) for v in (limit, iou_threshold, 0.0)
        )
        return graph.op("NonMaxSuppression", boxes, scores, *settings)
