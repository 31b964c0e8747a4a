"""SSD, RetinaNet and FCOS. The network decodes the boxes, and the graph's own NMS follows."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection import FCOS, ssd
from torchvision.models.detection.image_list import ImageList
from torchvision.ops import clip_boxes_to_image

from graphport_torch import altered, reference_mode
from graphport_torchvision._boxes import anchor_maps, far_corners, moved, without_background
from graphport_torchvision._transform import Image, Prepared, input_keys
from graphport_torchvision._weights import Built
from graphport_vision import (
    Admission,
    Canvas,
    Decoding,
    Detections,
    Detector,
    DetectorTrace,
    Level,
    Rows,
    Selection,
)

_STRIDES = (8, 16, 32, 64, 128)


def describe(built: Built) -> dict[str, Any]:
    model, classes = built.network, len(built.labels)
    keys, is_ssd = input_keys(model.transform), isinstance(model, ssd.SSD)
    if is_ssd:
        decoding = Decoding(rows=Rows(), classes=classes)
    else:
        counts = model.anchor_generator.num_anchors_per_location()
        levels = [
            Level(
                stride=stride,
                priors=((0, 0, 1, 1),) * count,
                scores=f"scores_{stride}",
                boxes=f"boxes_{stride}",
            )
            for stride, count in zip(_STRIDES, counts, strict=True)
        ]
        activation: Any = "none" if isinstance(model, FCOS) else "sigmoid"
        decoding = Decoding(
            levels=tuple(levels), classes=classes, coder="corners", activation=activation
        )
    limit = Admission(
        limit=model.topk_candidates, limit_per_class=is_ssd, limit_per_level=not is_ssd
    )
    selection = Selection(
        score_threshold=model.score_thresh,
        admission=limit,
        iou_threshold=model.nms_thresh,
        max_detections=model.detections_per_img,
    )
    detector = Detector(decoding=decoding, selection=selection, **keys)
    return {
        "network": _Ssd(model, detector.preprocess.size) if is_ssd else _Pyramid(model),
        "outputs": decoding.maps,
        "description": detector.as_json(),
        "reference": partial(_trace, model, decoding),
    }


class _Ssd(nn.Module):
    anchors: Tensor

    def __init__(self, model: Any, size: tuple[int, int]) -> None:
        super().__init__()
        self.model, self._far = model, size[::-1] * 2
        with reference_mode():
            images = torch.zeros(1, 3, *size)
            features = list(model.backbone(images).values())
            (anchors,) = model.anchor_generator(ImageList(images, [size]), features)
        self.register_buffer("anchors", anchors[None])

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self.model.head(list(self.model.backbone(images).values()))
        deltas = outputs["bbox_regression"] / torch.tensor(self.model.box_coder.weights)
        boxes = moved(self.anchors, deltas).relu().minimum(torch.tensor(self._far).float())
        return boxes, without_background(outputs["cls_logits"].softmax(2))


class _Pyramid(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor, sizes: Tensor) -> tuple[Tensor, ...]:
        model, maps = self.model, []
        classifier, regressor = model.head.classification_head, model.head.regression_head
        far = far_corners(sizes)[..., None, None]
        levels = zip(
            model.backbone(images).values(), model.anchor_generator.cell_anchors, strict=True
        )
        for features, first in levels:
            scores, shared = (
                classifier.cls_logits(classifier.conv(features)),
                regressor.conv(features),
            )
            deltas = torch.stack(regressor.bbox_reg(shared).split(4, 1), 1)
            anchors = anchor_maps(first, images, features)
            if isinstance(model, FCOS):
                scores = (scores.sigmoid() * regressor.bbox_ctrness(shared).sigmoid()).sqrt()
                low, high = anchors[:, :, :2], anchors[:, :, 2:]
                sides = torch.cat([low - high, high - low], 2)
                boxes = torch.cat([(low + high) / 2] * 2, 2) + deltas.relu() * sides
            else:
                boxes = moved(anchors, deltas)
            maps += [scores, boxes.relu().minimum(far).flatten(1, 2)]
        return tuple(maps)


@reference_mode()
def _trace(model: Any, decoding: Decoding, image: Image, canvas: Canvas) -> DetectorTrace:
    prepared = Prepared.of(model.transform, image, canvas)
    images, sizes = prepared.images, prepared.images.image_sizes
    features = list(model.backbone(images.tensors).values())
    outputs, (anchors,) = model.head(features), model.anchor_generator(images, features)
    decode = model.box_coder.decode if isinstance(model, FCOS) else model.box_coder.decode_single
    boxes = clip_boxes_to_image(decode(outputs["bbox_regression"][0], anchors), sizes[0])[None]
    logits = outputs["cls_logits"]
    # NMS keeps classes apart by moving their boxes far away, where float32 is too coarse.
    exact: Any = {name: each.double() for name, each in outputs.items()}
    if decoding.rows:
        maps, decoded = [boxes, without_background(logits.softmax(2))], None
    else:
        scores = logits.sigmoid()
        if isinstance(model, FCOS):
            scores = logits = (scores * outputs["bbox_ctrness"].sigmoid()).sqrt()
        decoded = {"boxes": boxes.numpy(), "scores": scores.numpy()}
        counts = [each[0, 0].numel() * len(decoding.levels[0].priors) for each in features]
        maps = [
            rows.reshape(1, *level.shape[2:], -1).permute(0, 3, 1, 2)
            for level, *both in zip(
                features, logits.split(counts, 1), boxes.split(counts, 1), strict=True
            )
            for rows in both
        ]
        exact, anchors = {k: v.split(counts, 1) for k, v in exact.items()}, anchors.split(counts)

    @reference_mode()
    def select(rule: Selection) -> Detections:
        settings = {"score_thresh": rule.score_threshold, "nms_thresh": rule.iou_threshold}
        view = altered(model, detections_per_img=rule.max_detections, **settings)
        (found,) = view.postprocess_detections(exact, [anchors], sizes)
        return prepared.detections(found)

    named = {name: each.numpy() for name, each in zip(decoding.maps, maps, strict=True)}
    return DetectorTrace(images.tensors.numpy(), named, select, decoded)
