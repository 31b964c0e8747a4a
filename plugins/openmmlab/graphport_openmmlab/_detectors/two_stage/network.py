"""A two-stage detector's prediction, for a whole batch and in fixed shapes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from graphport_openmmlab._detectors.two_stage.oriented import (
    glided,
    rotated_proposals,
    upright_around,
)
from graphport_torch.tensors import (
    as_rows,
    far_corner,
    gather_rows,
    masked_indices,
    nms_indices,
    nms_mask,
    one_hot,
    padded_top_k,
    positions,
)
from graphport_vision import Detector

# At the usual threshold of 0.05, trained models have a few hundred. TensorRT can rank this many.
_MOST_PAIRS = 3000
#: Stands in for a proposal that is not there.
_ANY_BOX = (0.0, 0.0, 8.0, 7.0, 0.0)


def stages_of(part: Any) -> list[Any]:
    return list(part) if isinstance(part, nn.ModuleList) else [part]


def pair_count(model: Any, classes: int) -> int:
    return min(int(model.rpn_head.test_cfg.max_per_img) * classes, _MOST_PAIRS)


def _decoded(head: Any, priors: Tensor, deltas: Tensor, corner: Tensor) -> Tensor:
    """All are [B, N, values]. A rotated box has five."""
    coder = head.bbox_coder
    if is_oriented(head):
        return rotated_proposals(coder, priors, deltas)
    deltas, vertices = deltas[..., : coder.encode_size], deltas[..., coder.encode_size :]
    own = coder.decode(priors.flatten(0, 1), deltas.flatten(0, 1))
    boxes: Tensor = getattr(own, "tensor", own).reshape(deltas.shape[0], -1, coder.encode_size)
    if coder.encode_size == 4:
        boxes = torch.min(boxes.clamp(min=0), corner) if coder.clip_border else boxes
        return glided(boxes, vertices, head.ratio_thr) if glides(head) else boxes
    if int(priors.shape[2]) == 4:
        return boxes
    return torch.cat([torch.min(boxes[..., :2].clamp(min=0), corner[:2] - 1), boxes[..., 2:]], 2)


def is_oriented(rpn: Any) -> bool:
    return bool(rpn.bbox_coder.encode_size == 6)


def glides(head: Any) -> bool:
    """Gliding Vertex: four more values move a box's corners, and a fifth says whether to."""
    return hasattr(head, "fix_coder")


def _rois(boxes: Tensor) -> Tensor:
    """Of all images in a row, each box after the number of its image."""
    images = positions(boxes, 0).float()[:, None, None].expand(-1, boxes.shape[1], 1)
    return torch.cat([images, boxes], 2).flatten(0, 1)


class TwoStage(nn.Module):
    """Gives the tensors of ``Rows.maps``."""

    def __init__(self, model: Any, detector: Detector) -> None:
        super().__init__()
        assert detector.decoding.rows
        assert detector.decoding.rows.proposals
        self.model = model
        self._rule, self._selection = detector.decoding.rows.proposals, detector.selection
        self._classes = detector.decoding.classes

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return self.detect(self.model.extract_feat(images), far_corner(images))

    def detect(self, features: Sequence[Tensor], corner: Tensor) -> tuple[Tensor, ...]:
        head = self.model.roi_head
        semantic = head.semantic_head(features)[1] if getattr(head, "with_semantic", 0) else None
        anchor_scores, anchor_boxes = self._anchors(features, corner)
        upright = list(map(upright_around, anchor_boxes))
        chosen, proposals = self._propose(anchor_scores, anchor_boxes, upright)
        regions, scores, deltas = self._refine(features, semantic, proposals, corner)

        scores = (scores * (chosen >= 0).float()[..., None]).flatten(1)
        scores, pairs = scores.topk(pair_count(self.model, self._classes), 1)
        owners = torch.div(pairs, self._classes, rounding_mode="trunc")
        shown_owners = owners.int()
        owners = shown_owners.long()  # only what leads to an output stays in the finished graph
        labels = pairs - owners * self._classes
        last = stages_of(head.bbox_head)[-1]
        deltas = gather_rows(deltas, owners if last.reg_class_agnostic else pairs)
        boxes = _decoded(last, gather_rows(regions[-1], owners), deltas, corner)
        scores = one_hot(labels, self._classes) * scores[..., None]
        after_nms: tuple[Tensor, ...] = ()
        if head.with_mask:
            members = (scores > 0).float().transpose(1, 2)
            if self._selection.across_classes:
                members = members.sum(1, keepdim=True)
            kept, rows = nms_indices(boxes, members, self._selection)
            masks = self._masks(
                features, semantic, gather_rows(boxes, rows), labels.gather(1, rows)
            )
            after_nms = (kept, masks)
        return (
            boxes,
            scores,
            *after_nms,
            shown_owners,
            *anchor_scores,
            *upright,
            chosen,
            *regions,
        )

    def _anchors(
        self, features: Sequence[Tensor], corner: Tensor
    ) -> tuple[list[Tensor], list[Tensor]]:
        rpn = self.model.rpn_head
        logits, deltas = rpn(features)
        grids = rpn.prior_generator.grid_priors([each.shape[2:] for each in logits], device="cpu")
        rows = [as_rows(each, rpn.cls_out_channels) for each in logits]
        scores = [
            (each.sigmoid() if rpn.use_sigmoid_cls else each.softmax(2))[..., 0] for each in rows
        ]
        boxes = []
        for grid, level in zip(grids, deltas, strict=True):
            priors = getattr(grid, "tensor", grid).expand(level.shape[0], -1, 4)
            boxes.append(_decoded(rpn, priors, as_rows(level, rpn.bbox_coder.encode_size), corner))
        return scores, boxes

    def _propose(
        self, scores: Sequence[Tensor], boxes: Sequence[Tensor], upright: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """The chosen anchors [B, P] and their boxes."""
        rule, most = self._rule, self.model.rpn_head.test_cfg.max_per_img
        assert rule.limit
        assert rule.iou_threshold is not None
        levels, first, form = [], 0, self._selection.form
        rotated = is_oriented(self.model.rpn_head)
        for level_scores, level_boxes, around in zip(scores, boxes, upright, strict=True):
            values, places = padded_top_k(level_scores, rule.limit)
            found = gather_rows(level_boxes, places)
            sides = found[..., 2:4] if rotated else found[..., 2:] - found[..., :2]
            entering = (values >= 0) & (
                torch.min(sides[..., 0], sides[..., 1]) > rule.smallest_side
            )
            members = entering.float()[:, None]
            competing = gather_rows(around, places) if rotated else found
            kept = nms_mask(competing, members, rule.iou_threshold, most, form)
            levels.append((values * kept + (kept - 1), places + first, found))
            first = first + level_scores.shape[1]
        values, anchors, found = (torch.cat(each, 1) for each in zip(*levels, strict=True))
        values, places = padded_top_k(values, most)
        real = values >= 0
        spare = torch.tensor(_ANY_BOX[: 4 + rotated])
        proposals = torch.where(real[..., None], gather_rows(found, places), spare)
        return masked_indices(anchors.gather(1, places), real), proposals

    def _refine(
        self, features: Sequence[Tensor], semantic: Tensor | None, boxes: Tensor, corner: Tensor
    ) -> tuple[list[Tensor], Tensor, Tensor]:
        """Each stage's regions, the scores [B, P, C], and the last deltas [B, P or P x C, _]."""
        stages = stages_of(self.model.roi_head.bbox_head)
        regions, logits, (batch, count) = [boxes], [], boxes.shape[:2]
        for index, stage in enumerate(stages):
            own, deltas = self._stage(index, features, semantic, _rois(regions[-1]))
            logits.append(own)
            deltas = deltas.reshape(batch, -1, stage.bbox_coder.encode_size + 5 * glides(stage))
            if index < len(stages) - 1:
                moves = deltas
                if not stage.reg_class_agnostic:
                    own = stage.loss_cls.get_activation(own) if stage.custom_activation else own
                    labels = own[:, :-1].argmax(1).reshape(batch, count)
                    moves = gather_rows(deltas, positions(boxes, 1) * self._classes + labels)
                regions.append(_decoded(stage, regions[-1], moves, corner))
        mean, last = sum(logits[1:], logits[0]) / len(logits), stages[-1]
        scores = last.loss_cls.get_activation(mean) if last.custom_cls_channels else mean.softmax(1)
        return regions, scores[:, : self._classes].reshape(batch, count, self._classes), deltas

    def _stage(
        self, index: int, features: Sequence[Tensor], semantic: Tensor | None, rois: Tensor
    ) -> tuple[Tensor, Tensor]:
        head = self.model.roi_head
        if semantic is not None and "bbox" in head.semantic_fusion:
            # HTC's own pools adaptively, to a size that a trace does not know.
            extractor = head.bbox_roi_extractor[index]
            size = extractor.roi_layers[0].output_size[0]
            step = head.semantic_roi_extractor.roi_layers[0].output_size[0] // size
            context = functional.avg_pool2d(head.semantic_roi_extractor([semantic], rois), step)
            pooled = extractor(features[: extractor.num_inputs], rois) + context
            logits, deltas = head.bbox_head[index](pooled)
            return logits, deltas
        stage = (index,) if hasattr(head, "num_stages") else ()
        results = head._bbox_forward(*stage, features, rois)
        parts = [
            results[name] for name in ("bbox_pred", "fix_pred", "ratio_pred") if name in results
        ]
        return results["cls_score"], torch.cat(parts, 1)

    def _masks(
        self, features: Sequence[Tensor], semantic: Tensor | None, boxes: Tensor, labels: Tensor
    ) -> Tensor:
        head, rois = self.model.roi_head, _rois(boxes)
        if hasattr(head, "semantic_fusion"):
            stages = head._mask_forward(-1, features, rois, semantic, training=False)["mask_preds"]
        elif hasattr(head, "num_stages"):
            stages = [
                head._mask_forward(stage, features, rois)["mask_preds"]
                for stage in range(head.num_stages)
            ]
        else:
            stages = [head._mask_forward(features, rois)["mask_preds"]]
        places = labels.reshape(-1, 1) * int(not stages_of(head.mask_head)[-1].class_agnostic)
        masks = [gather_rows(each.flatten(2), places).sigmoid() for each in stages]
        mean = sum(masks[1:], masks[0]) / len(masks)
        return mean.reshape(*labels.shape, *stages[0].shape[2:])
