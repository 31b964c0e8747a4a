"""Faster R-CNN and Mask R-CNN, for a whole batch and in fixed shapes."""

from __future__ import annotations

from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.roi_heads import maskrcnn_inference
from torchvision.ops import clip_boxes_to_image, roi_align

from graphport.plugin import Request, RequestError
from graphport_torch import altered, reference_mode
from graphport_torch.tensors import (
    as_rows,
    gather_rows,
    masked_indices,
    nms_indices,
    nms_mask,
    one_hot,
    padded_top_k,
    positions,
)
from graphport_torchvision._boxes import anchor_maps, far_corners, moved, without_background
from graphport_torchvision._transform import Image, Prepared, input_keys
from graphport_torchvision._weights import Built
from graphport_vision import (
    Canvas,
    Decoding,
    Detections,
    Detector,
    DetectorTrace,
    MaskDecoding,
    Proposals,
    Rows,
    Selection,
    SelectionOptions,
)

#: At the usual threshold, trained models have a few hundred. TensorRT can rank this many.
_MOST_PAIRS = 3000
_SMALLEST_SIDE = 0.01
_TRIED_SIDE = 128


def describe(built: Built, request: Request) -> dict[str, Any]:
    model, heads = built.network, built.network.roi_heads
    if heads.has_keypoint():
        raise RequestError(
            f"graphport does not convert the keypoints of {built.name}.",
            "Build it in Python, and give it to graphport.convert(module, example_inputs=...).",
        )
    _learn_scales(model)
    levels, masked = heads.box_roi_pool.map_levels, heads.has_mask()
    steps = range(levels.k_min + 1, levels.k_max + 1)
    proposals = Proposals(
        levels=len(model.rpn.anchor_generator.cell_anchors),
        iou_threshold=model.rpn.nms_thresh,
        limit=model.rpn.pre_nms_top_n(),
        smallest_side=model.rpn.min_size,
        poolings=1,
        size_steps=tuple(levels.s0 * 2.0 ** (level - levels.lvl0) for level in steps),
    )
    selection = Selection(
        score_threshold=heads.score_thresh,
        iou_threshold=heads.nms_thresh,
        max_detections=heads.detections_per_img,
    )
    if masked:  # its NMS is inside the network
        asked = request.read(SelectionOptions).model_dump(exclude_none=True)
        selection = selection.model_copy(update=asked)
    decoding = Decoding(
        rows=Rows(proposals=proposals, pairs=True, kept=("masks",) * masked),
        classes=len(built.labels),
        masks=MaskDecoding(kind="box-pixels") if masked else None,
    )
    detector = Detector(decoding=decoding, selection=selection, **input_keys(model.transform))
    return {
        "network": _Network(model, decoding.classes, selection),
        "outputs": decoding.maps,
        "description": detector.as_json(),
        "reference": partial(_trace, model, proposals),
    }


@reference_mode()
def _learn_scales(model: Any) -> None:
    """The pooling infers them from its first input, which must have no padding."""
    sizes = [(_TRIED_SIDE, _TRIED_SIDE)]
    features = model.backbone(torch.zeros(1, 3, *sizes[0]))
    for pool in filter(None, (model.roi_heads.box_roi_pool, model.roi_heads.mask_roi_pool)):
        pool(features, [torch.tensor([[0.0, 0, 8, 8]])], sizes)


def _pair_count(model: Any, classes: int) -> int:
    return min(int(model.rpn.post_nms_top_n()) * classes, _MOST_PAIRS)


def _is_large(boxes: Tensor, side: float) -> Tensor:
    return (boxes[..., 2:] - boxes[..., :2]).amin(-1) >= side


class _Network(nn.Module):
    """Gives the tensors of ``Rows.maps``."""

    def __init__(self, model: Any, classes: int, selection: Selection) -> None:
        super().__init__()
        self.model, self._classes, self._selection = model, classes, selection

    def forward(self, images: Tensor, sizes: Tensor) -> tuple[Tensor, ...]:
        heads, classes, far = self.model.roi_heads, self._classes, far_corners(sizes)
        features, batch = self.model.backbone(images), images.shape[0]
        anchor_scores, anchor_boxes = self._anchors(images, list(features.values()), far)
        chosen, regions = self._propose(anchor_scores, anchor_boxes)

        pooled = _pool(heads.box_roi_pool, features, regions)
        logits, deltas = heads.box_predictor(heads.box_head(pooled))
        scores = without_background(logits.softmax(1).reshape(batch, -1, classes))
        scores = (scores * (chosen >= 0).float()[..., None]).flatten(1)
        scores, pairs = scores.topk(_pair_count(self.model, classes), 1)
        shown_owners = torch.div(pairs, classes, rounding_mode="trunc").int()
        owners = shown_owners.long()  # only what leads to an output stays in the finished graph
        labels = pairs - owners * classes
        deltas = gather_rows(deltas.reshape(batch, -1, 4), pairs) / torch.tensor(
            heads.box_coder.weights
        )
        boxes = moved(gather_rows(regions, owners), deltas).relu().minimum(far)
        scores = one_hot(labels, classes) * (scores * _is_large(boxes, _SMALLEST_SIDE))[..., None]

        after_nms: tuple[Tensor, ...] = ()
        if heads.has_mask():
            kept, rows = nms_indices(boxes, (scores > 0).float().transpose(1, 2), self._selection)
            pooled = _pool(heads.mask_roi_pool, features, gather_rows(boxes, rows))
            every = heads.mask_predictor(heads.mask_head(pooled))
            masks = gather_rows(every.flatten(2), labels.gather(1, rows).reshape(-1, 1)).sigmoid()
            after_nms = (kept, masks.reshape(batch, -1, *every.shape[2:]))
        return (
            boxes,
            scores,
            *after_nms,
            shown_owners,
            *anchor_scores,
            *anchor_boxes,
            chosen,
            regions,
        )

    def _anchors(
        self, images: Tensor, features: list[Tensor], far: Tensor
    ) -> tuple[list[Tensor], list[Tensor]]:
        rpn, scores, boxes = self.model.rpn, [], []
        for logits, deltas, first in zip(
            *rpn.head(features), rpn.anchor_generator.cell_anchors, strict=True
        ):
            anchors = as_rows(anchor_maps(first, images, logits).flatten(1, 2), 4)
            scores.append(as_rows(logits, 1)[..., 0].sigmoid())
            boxes.append(moved(anchors, as_rows(deltas, 4)).relu().minimum(far))
        return scores, boxes

    def _propose(self, scores: list[Tensor], boxes: list[Tensor]) -> tuple[Tensor, Tensor]:
        """The chosen anchors [B, P] and their boxes."""
        rpn, levels, first = self.model.rpn, [], 0
        most = rpn.post_nms_top_n()
        for level_scores, level_boxes in zip(scores, boxes, strict=True):
            values, places = padded_top_k(level_scores, rpn.pre_nms_top_n())
            found = gather_rows(level_boxes, places)
            entering = (values >= rpn.score_thresh) & _is_large(found, rpn.min_size)
            kept = nms_mask(found, entering.float()[:, None], rpn.nms_thresh, most, "standard")
            levels.append((values * kept + (kept - 1), places + first, found))
            first = first + level_scores.shape[1]
        values, anchors, found = (torch.cat(each, 1) for each in zip(*levels, strict=True))
        values, places = padded_top_k(values, most)
        return masked_indices(anchors.gather(1, places), values >= 0), gather_rows(found, places)


def _pool(pool: Any, features: dict[str, Tensor], boxes: Tensor) -> Tensor:
    """Every level gets every box, and gives 0 for those of the others."""
    images = positions(boxes, 0).float()[:, None, None].expand(-1, boxes.shape[1], 1)
    rois, levels = torch.cat([images, boxes], 2).flatten(0, 1), pool.map_levels
    sides = rois[:, 3:] - rois[:, 1:3]
    sizes = (sides[:, :1] * sides[:, 1:]).sqrt() / levels.s0 * 2**levels.lvl0
    steps = 2 ** (torch.arange(levels.k_min + 1, levels.k_max + 1) - levels.eps)
    own, pooled = (sizes >= steps).float().sum(1, keepdim=True), []
    maps = (each for name, each in features.items() if name in pool.featmap_names)
    for level, (each, scale) in enumerate(zip(maps, pool.scales, strict=True)):
        given = torch.where(own == level, rois, torch.tensor([0, -8.0, -8, -6, -6]) / scale)
        pooled.append(roi_align(each, given, pool.output_size, scale, pool.sampling_ratio))
    total: Tensor = sum(pooled[1:], pooled[0])
    return total


@reference_mode()
def _trace(model: Any, rule: Proposals, image: Image, canvas: Canvas) -> DetectorTrace:
    """torchvision's own prediction, step by step, so that verification sees between the steps."""
    prepared, heads = Prepared.of(model.transform, image, canvas), model.roi_heads
    features, sizes = model.backbone(prepared.images.tensors), prepared.images.image_sizes
    regions, maps = _own_proposals(model.rpn, rule, prepared.images, features)
    logits, deltas = heads.box_predictor(
        heads.box_head(heads.box_roi_pool(features, [regions], sizes))
    )
    classes, count = logits.shape[1], _pair_count(model, logits.shape[1])
    boxes = clip_boxes_to_image(heads.box_coder.decode(deltas, [regions]), sizes[0]).reshape(-1, 4)
    scores, pairs = (
        without_background(logits.softmax(1)[None]).flatten().sort(descending=True, stable=True)
    )
    scores, pairs = scores[:count], pairs[:count]
    scores = scores * _is_large(boxes[pairs], _SMALLEST_SIDE)
    rows = {
        "row_boxes": boxes[pairs],
        "row_scores": functional.one_hot(pairs % classes, classes) * scores[:, None],
        "row_proposals": (pairs // classes).int(),
    }
    maps |= {k: torch.cat([v, v.new_zeros(count - len(v), *v.shape[1:])]) for k, v in rows.items()}

    @reference_mode()
    def mask(box: Tensor, label: Tensor) -> Any:
        pooled = heads.mask_roi_pool(features, [box], sizes)
        return maskrcnn_inference(heads.mask_predictor(heads.mask_head(pooled)), [label])[0]

    @reference_mode()
    def select(rule: Selection) -> Detections:
        settings = {"score_thresh": rule.score_threshold, "nms_thresh": rule.iou_threshold}
        view = altered(heads, detections_per_img=rule.max_detections, **settings)
        # NMS keeps classes apart by moving their boxes far away, where float32 is too coarse.
        lists = view.postprocess_detections(
            logits.double(), deltas.double(), [regions.double()], sizes
        )
        found = dict(zip(("boxes", "scores", "labels"), (each[0] for each in lists), strict=True))
        return prepared.detections(found, mask if heads.has_mask() else None)

    named = {name: each[None].numpy() for name, each in maps.items()}
    return DetectorTrace(prepared.images.tensors.numpy(), named, select)


def _own_proposals(
    rpn: Any, rule: Proposals, images: ImageList, features: dict[str, Tensor]
) -> tuple[Tensor, dict[str, Tensor]]:
    maps: dict[str, Tensor] = {}

    def watched(decoded: Tensor, logits: Tensor, sizes: Any, counts: list[int]) -> Any:
        (boxes,), (scores,) = rpn.filter_proposals(decoded.double(), logits.double(), sizes, counts)
        every = clip_boxes_to_image(decoded[0], sizes[0]), logits.double().sigmoid().flatten()
        maps.update(zip(rule.boxes, every[0].split(counts), strict=True))
        maps.update(zip(rule.scores, every[1].float().split(counts), strict=True))
        # It does not say which anchors it has chosen, so they are looked up.
        anchors = defaultdict(list)
        for anchor in torch.nonzero(every[1] >= min(scores.tolist(), default=2) - 1e-9)[
            :, 0
        ].tolist():
            anchors[every[0][anchor].numpy().tobytes()].append(anchor)
        chosen = torch.full((rpn.post_nms_top_n(),), -1, dtype=torch.int32)
        for rank, (box, score) in enumerate(zip(boxes.float(), scores, strict=True)):
            alike = anchors[box.numpy().tobytes()]
            chosen[rank] = alike.pop(int((every[1][alike] - score).abs().argmin()))
        maps["chosen_anchors"] = chosen
        return [boxes.float()], [scores]

    (regions,), _ = altered(rpn, filter_proposals=watched)(images, features)
    return regions, maps
