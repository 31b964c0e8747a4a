"""mmdet's own two-stage prediction, step by step, so that verification sees between the steps."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from graphport_openmmlab._detectors import settings
from graphport_openmmlab._detectors.two_stage.network import glides, pair_count
from graphport_openmmlab._detectors.two_stage.oriented import EQUAL_AREAS
from graphport_openmmlab._parts import Built
from graphport_torch import altered, reference_mode
from graphport_vision import Canvas, Detections, Detector, DetectorTrace, Proposals, Selection


@reference_mode()
def trace(
    built: Built, detector: Detector, image: NDArray[np.uint8], canvas: Canvas
) -> DetectorTrace:
    tensor, (sample,) = built.pipeline.prepare(image, canvas)
    stages = Stages(built.model, detector, tensor, sample.metainfo)
    return DetectorTrace(tensor.numpy(), stages.maps, stages.select)


class Stages:
    def __init__(
        self, model: Any, detector: Detector, images: Tensor, meta: dict[str, Any]
    ) -> None:
        rows = detector.decoding.rows
        assert rows
        assert rows.proposals
        self.meta = {**meta, "img_shape": tuple(images.shape[2:])}
        self.features = model.extract_feat(images)
        self._proposals, maps = _propose(model.rpn_head, rows.proposals, self.features, self.meta)
        self._head = head = copy.copy(model.roi_head)
        if glides(head.bbox_head):
            coder = head.bbox_head.fix_coder
            steady = altered(coder, decode=lambda *given: _without_ties(coder.decode(*given)))
            head._modules = {
                **head._modules,
                "bbox_head": altered(head.bbox_head, fix_coder=steady),
            }
        self._context: dict[str, Any] = {}
        if hasattr(head, "semantic_fusion"):
            semantic = head.semantic_head(self.features)[1] if head.with_semantic else None
            self._context = {"semantic_feat": semantic}
        head._bbox_forward = _once_for_each_stage(head._bbox_forward)
        classes = detector.decoding.classes
        self._rotated = bool(detector.decoding.rotation)
        found = self.boxes(None, rescale=False)
        maps |= _pairs(found, classes, pair_count(model, classes), 4 + self._rotated)
        self.maps = {name: each[None].numpy() for name, each in maps.items()}

    def boxes(self, asked: Any, *, rescale: bool) -> Any:
        (found,) = self._head.predict_bbox(
            self.features, [self.meta], [self._proposals], asked, rescale, **self._context
        )
        return found

    @reference_mode()
    def select(self, rule: Selection) -> Detections:
        head = self._head
        asked = settings.asked_settings(head.test_cfg, rule)
        found = self.boxes(asked, rescale=not (head.with_mask or self._rotated))
        if self._rotated:
            settings.rescale_rotated(found, self.meta, regular=glides(head.bbox_head))
        if not head.with_mask:
            return settings.as_detections(found, self.meta, rule)
        masks = [partial(self._mask, found[index]) for index in range(len(found))]
        found.bboxes = found.bboxes / torch.tensor(self.meta["scale_factor"] * 2)
        return settings.as_detections(found, self.meta, rule, masks)

    @reference_mode()
    def _mask(self, one: Any) -> NDArray[np.bool_]:
        height, width = self.meta["ori_shape"][:2]
        corner = one.bboxes[0, :2] / torch.tensor(self.meta["scale_factor"])
        if (corner > torch.tensor([width, height]) + 1).any():
            # The box lies in the padding. mmdet pastes nothing on a GPU, and raises on a CPU.
            return np.zeros((height, width), bool)
        (found,) = self._head.predict_mask(
            self.features, *self._context.values(), [self.meta], [copy.deepcopy(one)], True
        )
        return np.asarray(found.masks[0].numpy())


def _without_ties(quadrilaterals: Tensor) -> Tensor:
    """Two rectangles around one can be exactly as small, and OpenCV then chooses by rounding.

    Such a quadrilateral becomes the first of them. OpenCV measures all others as they are.
    """
    corners = torch.view_as_complex(quadrilaterals.double().reshape(-1, 4, 2))
    turns = torch.exp(1j * (corners.roll(-1, 1) - corners).angle())
    upright = torch.view_as_real(corners[:, None] / turns[..., None])
    low, high = upright.amin(2), upright.amax(2)
    areas = (high - low).prod(2)
    small = areas <= areas.amin(1, keepdim=True) * EQUAL_AREAS
    for row in (small.sum(1) > 1).nonzero()[:, 0]:
        side = small[row].nonzero()[0, 0]
        (left, top), (right, bottom) = low[row, side], high[row, side]
        across, down = (
            torch.stack([left, right, right, left]),
            torch.stack([top, top, bottom, bottom]),
        )
        corners[row] = torch.complex(across, down) * turns[row, side]
    return torch.view_as_real(corners).reshape(quadrilaterals.shape).float()


def _once_for_each_stage(forward: Any) -> Any:
    known: dict[int | None, Any] = {}

    def remembered(*arguments: Any, **keywords: Any) -> Any:
        if (stage := keywords.get("stage")) not in known:
            known[stage] = forward(*arguments, **keywords)
        return known[stage]

    return remembered


def _propose(
    head: Any, rule: Proposals, features: Sequence[Tensor], meta: dict[str, Any]
) -> tuple[Any, dict[str, Tensor]]:
    assert rule.limit
    assert rule.iou_threshold is not None
    logits, deltas = head(features)
    grids = head.prior_generator.grid_priors([each.shape[2:] for each in logits], device="cpu")
    maps: dict[str, Tensor] = {}
    ranked, first = [], 0
    for level, grid in enumerate(grids):
        rows = logits[level][0].permute(1, 2, 0).reshape(len(grid), -1)
        scores = (rows.sigmoid() if head.use_sigmoid_cls else rows.softmax(1))[:, 0]
        moves = deltas[level][0].permute(1, 2, 0).reshape(len(grid), -1)
        boxes = head.bbox_coder.decode(grid, moves, max_shape=meta["img_shape"])
        if (boxes := getattr(boxes, "tensor", boxes)).shape[1] == 5:
            from mmrotate.structures import rbox2hbox

            boxes = rbox2hbox(boxes)
        maps |= {rule.scores[level]: scores, rule.boxes[level]: boxes}
        order = (
            scores.sort(descending=True)[1] if len(grid) > rule.limit else torch.arange(len(grid))
        )
        ranked.append(first + order[: rule.limit])
        first += len(grid)

    def with_anchors(results: Any, **others: Any) -> Any:
        """They come in the order above, and each takes its number along through NMS."""
        results.anchors = torch.cat(ranked)
        return head._bbox_post_process(results, **others)

    watched = copy.copy(head)
    watched._bbox_post_process = with_anchors
    asked = copy.deepcopy(head.test_cfg)
    asked["nms"] = settings.class_by_class(rule.iou_threshold)
    (found,) = watched.predict_by_feat(logits, deltas, batch_img_metas=[meta], cfg=asked)
    chosen = found.get("anchors", torch.zeros(0)).int()
    maps["chosen_anchors"] = functional.pad(chosen, (0, asked.max_per_img - len(chosen)), value=-1)
    return found, maps


def _pairs(found: Any, classes: int, count: int, width: int) -> dict[str, Tensor]:
    """The best pairs of a proposal and a class, from the scores and boxes before NMS."""
    scores, pairs = found.scores[:, :classes].flatten().sort(descending=True, stable=True)
    scores, owners, labels = scores[:count], pairs[:count] // classes, pairs[:count] % classes
    boxes = found.bboxes.reshape(len(found), found.bboxes.shape[1] // width, width)
    rows = {
        "row_boxes": boxes.expand(-1, classes, width)[owners, labels],
        "row_scores": functional.one_hot(labels, classes) * scores[:, None],
        "row_proposals": owners.int(),
    }
    return {
        name: torch.cat([each, each.new_zeros(count - len(each), *each.shape[1:])])
        for name, each in rows.items()
    }
