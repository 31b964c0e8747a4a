"""A one-stage detector as a network, a description and a reference."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from mmdet.models import CenterNetHead, SingleStageDetector, SSDHead
from numpy.typing import NDArray
from torch import Tensor, nn

from graphport.plugin import RequestError, note
from graphport_openmmlab._detectors.registry import HeadParts, describer_of, overridden
from graphport_openmmlab._parts import Built, Parts
from graphport_openmmlab._pipeline.steps import image_steps, kind_of
from graphport_torch import reference_mode
from graphport_vision import Canvas, Detections, Detector, DetectorTrace, Selection, SizeRule

_EVERY_CANDIDATE = 2**31 - 1


class _Network(nn.Module):
    def __init__(self, model: Any, arrange: Callable[[Any], Sequence[Tensor]]) -> None:
        super().__init__()
        self.model = model
        self._arrange = arrange

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return tuple(self._arrange(self.model.bbox_head(self.model.extract_feat(images))))


def describe_detector(built: Built) -> Parts:
    model = built.model
    if not isinstance(model, SingleStageDetector) or overridden(type(model), SingleStageDetector):
        raise RequestError(
            f"The detector {type(model).__name__} is not supported.",
            "Supported are one-stage detectors that predict as SingleStageDetector does.",
        )
    describe = describer_of(type(model.bbox_head))
    if not model.bbox_head.test_cfg:
        raise RequestError(
            "The config has no model.test_cfg.", "Add one, with the thresholds and NMS."
        )
    rule = built.pipeline.preprocess
    if (rule.placement == "center-up") != isinstance(model.bbox_head, CenterNetHead):
        raise RequestError(
            "RandomCenterCropPad goes only with CenterNet's head, "
            "which alone undoes it and needs it.",
            "Give the model's own test pipeline.",
        )
    size = (
        (256, 256)
        if rule.varying and built.pipeline.size_rule.multiple in (1, 32, 64, 128)
        else rule.size
    )
    with reference_mode():
        outputs = model.bbox_head(model.extract_feat(torch.zeros(1, 3, *size)))
        head = describe(model.bbox_head, outputs)
        _check_strides(head, head.arrange(outputs), size)

    selection = head.selection
    if head.decoding.clip_margin is not None and _pads_after_the_pipeline(built):
        # mmdet clips to the image before NMS. A graph with one input knows only its own size.
        selection = selection.model_copy(update={"clip_to_image": True})
        note("Boxes are clipped to the padded input before NMS, and to the image after it.")
    detector = Detector(
        preprocess=rule,
        size_rule=_size_rule(built, head),
        decoding=head.decoding,
        selection=selection,
    )
    return Parts(
        task="detection",
        network=_Network(model, head.arrange),
        outputs=head.decoding.maps,
        description=detector.as_json(),
        reference=partial(_trace, built, head),
        class_count=head.decoding.classes,
    )


def _pads_after_the_pipeline(built: Built) -> bool:
    """Whether mmdet takes the image to end where the padding starts: a Pad step hides that."""
    padded = any(kind_of(step) == "Pad" for step in image_steps(built.config))
    return built.pipeline.preprocess.resize != "stretch" and not padded


def _check_strides(head: HeadParts, maps: Sequence[Tensor], size: tuple[int, int]) -> None:
    by_name = dict(zip(head.decoding.maps, maps, strict=True))
    for level in head.decoding.levels:
        grid = tuple(by_name[level.scores].shape[2:])
        if grid != tuple(-(-side // level.stride) for side in size):
            raise RequestError(
                f"The head has a stride of {level.stride}, "
                f"and the network makes a map of {grid} from {size}.",
                "Check the strides in the config.",
            )


def _size_rule(built: Built, head: HeadParts) -> SizeRule:
    if isinstance(built.model.bbox_head, SSDHead):  # its anchors are made for one size
        return SizeRule(fixed=True)
    if built.pipeline.preprocess.varying or built.pipeline.size_rule.multiple > 1:
        return built.pipeline.size_rule
    # Necks that double a map's size need every level to halve evenly.
    stride = max(level.stride for level in head.decoding.levels)
    while any(side % stride for side in built.pipeline.preprocess.size):
        stride //= 2
    return SizeRule(smallest=max(stride, 32), multiple=stride)


@reference_mode()
def _trace(
    built: Built, head: HeadParts, image: NDArray[np.uint8], canvas: Canvas
) -> DetectorTrace:
    tensor, (sample,) = built.pipeline.prepare(image, canvas)
    outputs = built.model.bbox_head(built.model.extract_feat(tensor))
    maps = dict(
        zip(head.decoding.maps, (each.numpy() for each in head.arrange(outputs)), strict=True)
    )
    meta = {**sample.metainfo, "img_shape": canvas.size}
    return DetectorTrace(
        tensor.numpy(), maps, partial(_predict, built.model.bbox_head, outputs, meta)
    )


@reference_mode()
def _predict(head: Any, outputs: Any, meta: dict[str, Any], rule: Selection) -> Detections:
    """The rest of the head's own ``predict``, with the request's thresholds."""
    head = copy.copy(head)
    settings = head.test_cfg = copy.deepcopy(head.test_cfg)
    settings.update(score_thr=rule.score_threshold, max_per_img=rule.max_detections)
    if "nms" in settings:
        # mmcv shifts the classes apart, and float32 then rounds boxes enough to tip overlaps.
        # Together these two settings make it go class by class, with no shift.
        by_class = {"class_agnostic": True, "split_thr": 1}
        settings["nms"] = {"type": "nms", "iou_threshold": rule.iou_threshold, **by_class}
    if settings.get("nms_pre", 1) <= 0 or not (rule.admission and rule.admission.limit):
        settings["nms_pre"] = _EVERY_CANDIDATE  # mmdet takes -1 for "all but the last"
    (found,) = head.predict_by_feat(*copy.deepcopy(outputs), batch_img_metas=[meta], rescale=True)
    if isinstance(head, CenterNetHead):  # it has no threshold of its own
        found = found[found.scores > rule.score_threshold]
    found = found[: rule.max_detections]  # and some heads have no limit
    boxes = found.bboxes.numpy()
    if rule.clip_to_image:
        boxes = boxes.clip(0, np.array(meta["ori_shape"][::-1] * 2, np.float32))
    return Detections(boxes, found.scores.numpy(), found.labels.numpy().astype(np.int32))
