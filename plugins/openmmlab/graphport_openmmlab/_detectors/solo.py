"""SOLO and SOLOv2, which find masks with no boxes, and thin them out with matrix NMS."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from graphport.plugin import depends_on
from graphport_openmmlab._detectors import settings
from graphport_openmmlab._parts import Built, Parts, require_known
from graphport_torch import altered, reference_mode
from graphport_torch.tensors import (
    as_rows,
    far_corner,
    gather_rows,
    masked_indices,
    one_hot,
    padded_top_k,
    positions,
)
from graphport_vision import (
    Canvas,
    Decoding,
    Detections,
    Detector,
    DetectorTrace,
    MaskDecoding,
    Rows,
    Selection,
    SelectionOptions,
)

_HEADS = ("SOLOHead", "SOLOV2Head")


def describe(built: Built) -> Parts:
    head = built.model.mask_head
    for method in ("forward", "predict_by_feat", "_predict_by_feat_single"):
        require_known(head, method, _HEADS)
    own = head.test_cfg
    settings.require_settings(own)
    if getattr(head, "dynamic_conv_size", 1) != 1 or getattr(head, "mask_stride", 4) != 4:
        raise settings.unsupported("kind of mask", "1x1 kernels, at a stride of 4")
    if own.nms_pre <= 0 or own.kernel not in ("gaussian", "linear"):
        raise settings.unsupported("matrix NMS", "nms_pre above 0, and a gaussian or linear kernel")
    if most := built.request.read(SelectionOptions).max_detections:
        depends_on(None)  # the cache knows a network by its loader's options alone
    rule = Selection(
        score_threshold=max(own.filter_thr, 0),
        iou_threshold=1,
        max_detections=most or settings.detection_limit(own),
        clip_to_image=True,
    )
    decoding = Decoding(
        rows=Rows(kept=("masks",), shown=_shown_names(head)),
        classes=head.num_classes,
        masks=MaskDecoding(kind="whole", threshold=own.mask_thr, gives_boxes=True),
    )
    detector = Detector(
        preprocess=built.pipeline.preprocess,
        size_rule=settings.size_rule(built, 32),
        decoding=decoding,
        selection=rule,
    )
    return Parts(
        task="detection",
        network=_Network(built.model, rule.max_detections),
        outputs=decoding.maps,
        description=detector.as_json(),
        reference=partial(_trace, built),
        class_count=head.num_classes,
    )


def _plain_outputs(head: Any, features: Sequence[Tensor]) -> Any:
    """As in training, where SOLO's forward stops at the logits. Its layers stay as they are."""
    return altered(head, training=True).forward(features)


def _shown_names(head: Any) -> tuple[str, ...]:
    return (*(f"cell_logits_{level}" for level in range(head.num_levels)), "mask_features")


def _shown(outputs: Any) -> tuple[Tensor, ...]:
    return (*outputs[1], outputs[2] if len(outputs) > 2 else outputs[0][-1])


def _peaks(scores: Tensor) -> Tensor:
    """0 where the cell above, the one to the left or the one between has a higher score."""
    highest = functional.max_pool2d(functional.pad(scores, (1, 0, 1, 0)), 2, stride=1)
    return scores * (scores >= highest).float()


class _Network(nn.Module):
    def __init__(self, model: Any, most: int) -> None:
        super().__init__()
        self.model, self._most = model, most

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        head, own = self.model.mask_head, self.model.mask_head.test_cfg
        outputs, classes = _plain_outputs(head, self.model.extract_feat(images)), head.num_classes
        peaks = [as_rows(_peaks(each.sigmoid()), classes) for each in outputs[1]]
        scores, pairs = padded_top_k(torch.cat(peaks, 1).flatten(1), own.nms_pre)
        cells = torch.div(pairs, classes, rounding_mode="trunc")
        labels = pairs - cells * classes
        masks = self._masks(outputs, cells)

        planes = masks.flatten(2)
        inside = (planes > own.mask_thr).float()
        areas = inside.sum(2)
        strides = np.repeat(head.strides, np.square(head.num_grids)).astype(np.float32)
        real = (scores > own.score_thr) & (areas > torch.from_numpy(strides)[cells])
        scores = scores * real.float() * (planes * inside).sum(2) / areas.clamp(min=1)
        scores, order = padded_top_k(scores * self._decay(inside, scores, labels), self._most)

        masks = gather_rows(planes, order).reshape(-1, self._most, *masks.shape[2:])
        boxes = _around(masks > own.mask_thr, far_corner(images))
        kept = masked_indices(positions(scores, 1)[None], scores > 0)
        scores = one_hot(labels.gather(1, order), classes) * scores.clamp(min=0)[..., None]
        return boxes, scores, kept, masks, *_shown(outputs)

    def _masks(self, outputs: Any, cells: Tensor) -> Tensor:
        """Probabilities [B, N, H / 4, W / 4] for those cells."""
        head, count = self.model.mask_head, cells.shape[1]
        if len(outputs) > 2:
            kernels = torch.cat([as_rows(each, head.kernel_out_channels) for each in outputs[0]], 1)
            logits: Tensor = gather_rows(kernels, cells) @ outputs[2].flatten(2)
            return logits.reshape(-1, count, *outputs[2].shape[2:]).sigmoid()
        levels, first, size = [], 0, outputs[0][0].shape[2:]
        for logits, side in zip(outputs[0], head.num_grids, strict=True):
            here = (cells >= first) & (cells < first + side**2)
            chosen = gather_rows(logits.flatten(2), (cells - first) * here.long()).sigmoid()
            chosen = (chosen * here.float()[..., None]).reshape(-1, count, *logits.shape[2:])
            levels.append(functional.interpolate(chosen, size, mode="bilinear"))
            first += side**2
        return sum(levels[1:], levels[0])

    def _decay(self, inside: Tensor, scores: Tensor, labels: Tensor) -> Tensor:
        """Matrix NMS: how far each score falls for the better masks of its class."""
        own, areas, places = self.model.mask_head.test_cfg, inside.sum(2), positions(scores, 1)
        shared = inside @ inside.transpose(1, 2)
        overlaps = shared / (areas[:, :, None] + areas[:, None] - shared).clamp(min=1)
        ahead, behind = scores[:, :, None], scores[:, None]
        better = (ahead > behind) | ((ahead == behind) & (places[:, None] < places))
        overlaps = overlaps * (better & (labels[:, :, None] == labels[:, None])).float()
        own_worst = overlaps.amax(1)[:, :, None]
        if own.kernel == "gaussian":
            return torch.exp(-own.sigma * (overlaps**2 - own_worst**2).amax(1))
        return ((1 - overlaps) / (1 - own_worst).clamp(min=1e-12)).amin(1)


def _around(inside: Tensor, corner: Tensor) -> Tensor:
    """The boxes of masks [B, K, h, w] that span the input."""
    ends = []
    for axis in (2, 3):
        line = inside.float().amax(axis)
        places, length = positions(line, 2).float(), torch.ones(()) * line.shape[2]
        first, last = length - (line * (length - places)).amax(2), (line * (places + 1)).amax(2)
        ends.append(torch.stack([torch.min(first, last), last], 2) / length)
    return torch.stack(ends, 3).flatten(2) * corner


@reference_mode()
def _trace(built: Built, image: NDArray[np.uint8], canvas: Canvas) -> DetectorTrace:
    tensor, (sample,) = built.pipeline.prepare(image, canvas)
    head, features = built.model.mask_head, built.model.extract_feat(tensor)
    shown = _shown(_plain_outputs(head, features))
    maps = {name: each.numpy() for name, each in zip(_shown_names(head), shown, strict=True)}
    return DetectorTrace(tensor.numpy(), maps, partial(_predict, head, features, sample))


@reference_mode()
def _predict(head: Any, features: Sequence[Tensor], sample: Any, rule: Selection) -> Detections:
    from mmdet.structures.mask import mask2bbox

    head = copy.copy(head)
    head.test_cfg = copy.deepcopy(head.test_cfg)
    head.test_cfg.update(filter_thr=rule.score_threshold, max_per_img=rule.max_detections)
    (found,) = head.predict(features, [sample], rescale=True)
    found.bboxes = mask2bbox(found.masks.bool())
    return settings.as_detections(found, sample.metainfo, rule)
