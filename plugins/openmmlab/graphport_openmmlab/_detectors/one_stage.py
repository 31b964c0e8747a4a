"""A one-stage detector as a network, a description and a reference."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from graphport.plugin import RequestError, note
from graphport_openmmlab._detectors import settings
from graphport_openmmlab._detectors.decoding_heads import unmask
from graphport_openmmlab._detectors.mask_heads import with_mask_head
from graphport_openmmlab._detectors.registry import HeadParts, describer_of
from graphport_openmmlab._parts import Built, Parts
from graphport_torch import reference_mode
from graphport_vision import Canvas, Detections, Detector, DetectorTrace, Selection, SizeRule

_EVERY_CANDIDATE = 2**31 - 1


def _outputs(model: Any, images: Tensor) -> Any:
    """The head's own, and last any features that a separate mask head works on."""
    features = model.extract_feat(images)
    outputs = model.bbox_head(features)
    return (*outputs, model.mask_head.mask_feature_head(features)) if model.with_mask else outputs


class _Network(nn.Module):
    def __init__(self, model: Any, arrange: Callable[[Any], Sequence[Tensor]]) -> None:
        super().__init__()
        self.model = model
        self._arrange = arrange

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return tuple(self._arrange(_outputs(self.model, images)))


def describe(built: Built) -> Parts:
    from mmdet.models import CenterNetHead, SSDHead

    model = built.model
    describe_head = describer_of(type(model.bbox_head))
    settings.require_settings(model.bbox_head.test_cfg)
    unmask(model.bbox_head)
    if isinstance(model.bbox_head, SSDHead) and not hasattr(model.bbox_head, "loss_cls"):
        model.bbox_head.loss_cls = None  # mmdet 3.3.0 reads it to predict, and never sets it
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
        outputs = _outputs(model, built.blank(size))
        head = describe_head(model.bbox_head, outputs)
        if model.with_mask:
            head = with_mask_head(head, model.mask_head)
        _check_strides(head, head.arrange(outputs), size)

    selection = head.selection
    if selection.soft and head.decoding.masks:
        raise settings.unsupported("soft NMS, in a model with masks,", "type='nms'")
    if head.decoding.rotation and head.decoding.clip_margin is not None:
        note("The boxes' centres are kept inside the padded input, and not inside the image.")
    elif head.decoding.clip_margin is not None:
        selection = settings.clipped_in_two_steps(built, selection)
    sizes = settings.size_rule(built, max(level.stride for level in head.decoding.levels))
    if isinstance(model.bbox_head, SSDHead):  # its anchors are made for one size
        sizes = SizeRule(fixed=True)
    detector = Detector(
        preprocess=rule, size_rule=sizes, decoding=head.decoding, selection=selection
    )
    return Parts(
        task="rotated-detection" if head.decoding.rotation else "detection",
        network=_Network(model, head.arrange),
        outputs=head.decoding.maps,
        description=detector.as_json(),
        reference=partial(_trace, built, head),
        class_count=head.decoding.classes,
    )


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


@reference_mode()
def _trace(
    built: Built, head: HeadParts, image: NDArray[np.uint8], canvas: Canvas
) -> DetectorTrace:
    tensor, (sample,) = built.pipeline.prepare(image, canvas)
    outputs = _outputs(built.model, tensor)
    maps = dict(
        zip(head.decoding.maps, (each.numpy() for each in head.arrange(outputs)), strict=True)
    )
    return DetectorTrace(
        tensor.numpy(), maps, partial(_predict, built.model, outputs, sample.metainfo)
    )


@reference_mode()
def _predict(model: Any, outputs: Any, meta: dict[str, Any], rule: Selection) -> Detections:
    """The rest of the model's own ``predict``, with the request's thresholds."""
    from mmdet.models import CenterNetHead

    head = copy.copy(model.bbox_head)
    asked = head.test_cfg = settings.asked_settings(head.test_cfg, rule)
    if asked.get("nms_pre", 1) <= 0 or not (rule.admission and rule.admission.limit):
        asked["nms_pre"] = _EVERY_CANDIDATE  # mmdet takes -1 for "all but the last"
    if rule.voting:
        head.score_voting = partial(_voting_in_order, head.score_voting)
    rotated = asked.get("nms", {}).get("type") == "nms_rotated"
    (found,) = head.predict_by_feat(
        *copy.deepcopy(outputs[:-1] if model.with_mask else outputs),
        batch_img_metas=[{**meta, "img_shape": meta["batch_input_shape"]}],
        rescale=not (model.with_mask or rotated),
    )
    if rotated:
        settings.rescale_rotated(found, meta)
    if isinstance(head, CenterNetHead):  # it has no threshold of its own
        found = found[found.scores > rule.score_threshold]
    found = found[: rule.max_detections]  # and some heads have no limit
    if model.with_mask:
        masks = model.mask_head.forward_single(outputs[-1][0], found)
        (found,) = model.mask_head.predict_by_feat(masks, [found], [meta], rescale=True)
    return settings.as_detections(found, meta, rule)


def _voting_in_order(vote: Any, boxes: Tensor, labels: Tensor, *others: Any) -> Any:
    """mmdet's own sorts by class, and makes NaN of a box with no area."""
    moved = torch.empty_like(boxes)
    moved[labels.sort(stable=True).indices] = vote(boxes, labels, *others)[0]
    return torch.where(moved.isnan(), boxes, moved), labels
