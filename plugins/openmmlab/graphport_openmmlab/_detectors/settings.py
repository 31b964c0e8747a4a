"""What all detectors share: reading a ``test_cfg``, and setting one for the reference."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from graphport.plugin import Backend, RequestError, depends_on, find_record, note
from graphport_openmmlab._parts import Built
from graphport_openmmlab._pipeline.steps import image_steps, kind_of
from graphport_vision import Admission, Detections, Masks, Selection, SelectionOptions, SizeRule

_DEFAULT_LIMIT = 1000


def unsupported(what: str, supported: str) -> RequestError:
    return RequestError(f"The head's {what} is not supported.", f"Supported: {supported}.")


def require_settings(settings: Any) -> None:
    if not settings:
        raise RequestError(
            "The config has no model.test_cfg.", "Add one, with the thresholds and NMS."
        )


def coder_name(head: Any) -> str:
    """With its codebase, and of the class itself: a subclass may decode in another way."""
    kind = type(head.bbox_coder)
    return f"{kind.__module__.partition('.')[0]}.{kind.__name__}"


def iou_threshold(settings: Mapping[str, Any], kind: str = "nms") -> float:
    """Of NMS that must be hard, and for each class."""
    return float(suppression(settings, kind, soft=False, across_classes=False)["iou_threshold"])


def suppression(
    settings: Mapping[str, Any], kind: str = "nms", *, soft: bool, across_classes: bool = True
) -> dict[str, Any]:
    """``test_cfg.nms`` as fields of a ``Selection``. The keywords say what the model may have."""
    nms = dict(settings.get("nms") or {})
    fields: dict[str, Any] = {}
    nms.pop("split_thr", None)  # it changes the speed alone
    if across_classes:
        fields["across_classes"] = bool(nms.pop("class_agnostic", False))
    kinds = (kind, "soft_nms") if soft and kind == "nms" else (kind,)
    if "soft_nms" in kinds and nms.get("type") == "soft_nms":
        nms = {"method": "linear", "sigma": 0.5, "min_score": 1e-3, "iou_threshold": 0.3, **nms}
        if nms["method"] in ("linear", "gaussian"):
            fields["soft"] = {"least_score": nms.pop("min_score")}
            fields["soft"] |= {key: nms.pop(key) for key in ("method", "sigma")}
    iou = nms.pop("iou_threshold", None)
    if nms.pop("type", "nms") not in kinds or any(nms.values()) or iou is None:
        raise unsupported(
            f"test_cfg.nms={dict(settings.get('nms') or {})}",
            f"type={' or '.join(map(repr, kinds))} with iou_threshold",
        )
    return {"iou_threshold": float(iou), **fields}


def detection_limit(settings: Mapping[str, Any]) -> int:
    if (limit := int(settings.get("max_per_img", -1))) > 0:
        return limit
    note(f"The model has no limit on its detections. A graph needs one, so it is {_DEFAULT_LIMIT}.")
    return _DEFAULT_LIMIT


def selection(
    settings: Mapping[str, Any], admission: Admission, kind: str = "nms", **others: Any
) -> Selection:
    smallest = settings.get("min_bbox_size", -1)
    if smallest > 0:
        raise unsupported(
            f"test_cfg.min_bbox_size={smallest}", "0, since a graph does not know the image's scale"
        )
    return Selection(
        score_threshold=settings.get("score_thr", 0),
        admission=admission.model_copy(update={"drop_empty_boxes": smallest == 0}),
        max_detections=detection_limit(settings),
        **suppression(settings, kind, soft=True),
        **others,
    )


def with_builtin_nms(rule: Selection, built: Built, *, is_final: bool) -> Selection:
    """Apply the request to NMS inside a network. ``is_final`` says that no other NMS follows."""
    request = built.request
    backends = request.given.get("backend") or ()
    lacking = any(
        "NonMaxSuppression"
        in find_record(Backend, name).capabilities_for(request).unsupported_operators
        for name in ([backends] if isinstance(backends, str) else backends)
    )
    asked = {"form": request.given.get("nms") or ("plain" if lacking else "standard")}
    if is_final:
        given = request.read(SelectionOptions)
        asked |= given.model_dump(include={"iou_threshold", "max_detections"}, exclude_none=True)
    changed = rule.model_copy(update=asked)
    if changed != rule:
        depends_on(None)  # the cache knows a network by its loader's options alone
    return changed


def clipped_in_two_steps(built: Built, rule: Selection) -> Selection:
    """mmdet clips to the image before NMS. A graph with one input knows only its own size."""
    # After a Pad step, mmdet too takes the padding for part of the image.
    padded = any(kind_of(step) == "Pad" for step in image_steps(built.config))
    if padded or built.pipeline.preprocess.resize == "stretch":
        return rule
    note("Boxes are clipped to the padded input before NMS, and to the image after it.")
    return rule.model_copy(update={"clip_to_image": True})


def size_rule(built: Built, stride: int) -> SizeRule:
    if built.pipeline.preprocess.varying or built.pipeline.size_rule.multiple > 1:
        return built.pipeline.size_rule
    # Necks that double a map's size need every level to halve evenly.
    while any(side % stride for side in built.pipeline.preprocess.size):
        stride //= 2
    return SizeRule(smallest=max(stride, 32), multiple=stride)


def class_by_class(iou: float, kind: str = "nms") -> dict[str, Any]:
    """mmcv shifts the classes apart, and float32 then rounds boxes enough to change an IoU test.

    Together the last two settings make it take one class at a time, with no shift.
    """
    return {"type": kind, "iou_threshold": iou, "class_agnostic": True, "split_thr": 1}


def asked_settings(own: Any, rule: Selection) -> Any:
    """A ``test_cfg`` with the request's thresholds."""
    settings = copy.deepcopy(own)
    settings.update(score_thr=rule.score_threshold, max_per_img=rule.max_detections)
    if "nms" in settings:
        kind = settings["nms"].get("type", "nms")
        settings["nms"] = {**settings["nms"], **class_by_class(rule.iou_threshold, kind)}
        if rule.across_classes:
            settings["nms"]["split_thr"] = float("inf")
    return settings


def rescale_rotated(found: Any, meta: Mapping[str, Any], *, regular: bool = False) -> None:
    """After NMS, since two scales that differ by rounding bend the boxes.

    ``regular`` is for boxes from OpenCV, whose releases differ in which side they call the width.
    """
    from mmrotate.structures import RotatedBoxes

    boxes = RotatedBoxes(getattr(found.bboxes, "tensor", found.bboxes))
    if regular:
        boxes.regularize_boxes("le90")
    boxes.rescale_([1 / each for each in meta["scale_factor"]])
    found.bboxes = boxes.tensor


def as_detections(
    found: Any,
    meta: Mapping[str, Any],
    rule: Selection,
    masks: Sequence[Callable[[], Any]] | None = None,
) -> Detections:
    """From mmdet's instances, in the original's pixels."""
    if rule.soft:  # mmcv lets the first box of each class pass, whatever its score
        found = found[found.scores > rule.soft.least_score]
    boxes = found.bboxes.numpy()
    if "moved_by" in meta:
        boxes = boxes - np.tile(np.divide(meta["moved_by"], meta["scale_factor"]), 2).astype(
            np.float32
        )
    if rule.clip_to_image:
        boxes = boxes.clip(0, np.array(meta["ori_shape"][::-1] * 2, np.float32))
    if masks is None and "masks" in found:
        masks = [partial(_whole, each, meta["ori_shape"]) for each in found.masks]
    labels = found.labels.numpy().astype(np.int32)
    return Detections(
        boxes, found.scores.numpy(), labels, masks=None if masks is None else Masks(masks)
    )


def _whole(mask: Any, size: Sequence[int]) -> Any:
    """RTMDet-Ins rounds the size of its masks, which can leave them a pixel short."""
    spare = [(0, side - own) for side, own in zip(size, mask.shape, strict=True)]
    return np.pad(mask.bool().numpy(), spare)
