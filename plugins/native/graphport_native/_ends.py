"""What the library does before and after the network, from the model's description."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from graphport.plugin import Plan, Request, RequestError
from graphport_native._table import Head, Level, Resizing, Task, View
from graphport_vision import LOGITS, Admission, Classifier, Detector

#: Each in the order of the engine's numbers for it.
_FILTERS = (
    None,
    "opencv bilinear",
    "opencv area and bilinear",
    "pillow bilinear",
    "pillow bicubic",
)
_FITS = ("fit", "fit-half-up", "fit-down", "fit-scaled", "fit-truncated", "cover", "stretch")
_PLACEMENTS = ("top-left", "center", "center-up", "center-half", "center-down")
_SCORINGS = ("none", "sigmoid", "softmax")
_CODERS = ("distance", "log-distance", "size", "log-size", "yolov3", "yolov5")
#: Sigmoid rounds, so a logit this far below the threshold's is looked at too.
_MARGIN = 1e-3


def described(description: Mapping[str, Any]) -> Detector | Classifier | None:
    """None for any other task, whose library takes and gives tensors."""
    if "decoding" in description:
        return Detector.within(description)
    is_classifier = (
        "activation" in description and description.keys() <= Classifier.model_fields.keys()
    )
    return Classifier.model_validate(description) if is_classifier else None


def check_plan(plan: Plan, request: Request) -> None:
    model = described(plan.description)
    found = {**_unsupported_resizing(model), **_unsupported_decoding(model)} if model else {}
    found["images that are warped to its size"] = plan.description.get("warps")
    if lacking := [what for what, is_there in found.items() if is_there]:
        raise RequestError(
            f"The native engine cannot take {', or '.join(lacking)}.", "Choose another backend."
        )


def _filter_of(model: Detector | Classifier) -> str:
    rule = model.preprocess
    methods = dict.fromkeys(filter(None, (rule.shrinking_interpolation, rule.interpolation)))
    return f"{rule.library} {' and '.join(methods)}"


def _unsupported_resizing(model: Detector | Classifier) -> dict[str, object]:
    rule = model.preprocess
    name = _filter_of(model)
    return {
        "an input that is not colour bytes": not model.embed_preprocess
        or model.pixel_format != "bytes",
        f"resizing with {name}": name not in _FILTERS
        or ("area" in name and rule.resize == "stretch"),
        f"the resizing rule {rule.resize}": rule.resize not in _FITS,
        "an input size that follows the image": rule.varying,
    }


def _unsupported_decoding(model: Detector | Classifier) -> dict[str, object]:
    if not isinstance(model, Detector):
        return {}
    decoding, selection = model.decoding, model.selection
    rules = selection.admission or Admission()
    return {
        "a network that decodes its boxes itself": decoding.rows or decoding.coder not in _CODERS,
        "masks": decoding.masks,
        "rotated boxes": decoding.rotation,
        "prompts at run time": model.prompts or rules.drop_last_class,
        "softmax over the classes": decoding.activation == "softmax",
        "soft NMS or box voting": selection.soft or selection.voting,
        "a limit for each class": selection.max_per_class or rules.limit_per_class,
        "this model's choice of candidates": rules.limit_boxes or rules.peak_window > 1,
    }


def resizing_of(model: Detector | Classifier) -> Resizing:
    rule = model.preprocess
    assert model.size
    return Resizing(
        filter=_FILTERS.index(_filter_of(model)),
        fit=_FITS.index(rule.resize),
        placement=_PLACEMENTS.index(rule.placement),
        enlarges=rule.enlarges,
        size=rule.size,
        goal=tuple(math.floor(side / rule.crop_fraction) for side in rule.size),
        multiple=model.padding_step * model.pad_to_stride,
        least_size=(model.size.height.low, model.size.width.low),
        padding=tuple(map(round, rule.pad_value[:: 1 if rule.color_order == "BGR" else -1])),
    )


def maps_of(model: Detector | Classifier) -> tuple[str, ...]:
    return model.decoding.maps if isinstance(model, Detector) else (LOGITS,)


def classifier_head(model: Classifier, logits: View) -> Head:
    return Head(Task.CLASSIFICATION, _SCORINGS.index(model.activation), logits, logits.channels)


def detector_head(
    model: Detector, view: Callable[[str], View], threshold: float | None
) -> tuple[Head, list[Level]]:
    """A score must be above ``threshold``. With none, the description has it."""
    decoding, selection = model.decoding, model.selection
    rules = selection.admission or Admission()
    if threshold is None:
        own = np.float32(selection.score_threshold)
        threshold = float(np.nextafter(own, np.float32(-1)) if selection.score_inclusive else own)
    is_logit = decoding.activation == "sigmoid"
    least = threshold if threshold > 0 else -math.inf
    if is_logit and 0 < threshold < 1:
        least = math.log(threshold / (1 - threshold)) - _MARGIN / (1 - threshold)
    levels = []
    for each in decoding.levels:
        names = (each.scores, each.boxes, each.factors, each.keypoints, each.keypoint_scores)
        # A score is no higher than its factor, and that map is far smaller.
        gate = (
            each.factors if each.factors and is_logit and not rules.before_factor else each.scores
        )
        levels.append(
            Level(each.stride, each.priors, view(gate), [view(n) if n else None for n in names])
        )
    head = Head(
        task=Task.DETECTION,
        scoring=_SCORINGS.index(decoding.activation),
        classes=decoding.classes,
        keypoints=decoding.keypoints,
        has_keypoint_scores=decoding.keypoint_scores,
        coder=_CODERS.index(decoding.coder),
        bins=decoding.bins,
        means=decoding.means,
        stds=decoding.stds,
        log_limit=math.inf if decoding.log_limit is None else decoding.log_limit,
        clip_margin=-1 if decoding.clip_margin is None else decoding.clip_margin,
        least_gate=least,
        score_threshold=threshold,
        factor_threshold=rules.factor_threshold or 0,
        best_class_only=rules.best_class_only,
        before_factor=rules.before_factor,
        limit=rules.limit or 0,
        limit_per_level=rules.limit_per_level,
        drop_empty_boxes=rules.drop_empty_boxes,
        max_candidates=selection.max_candidates or 0,
        iou_threshold=selection.iou_threshold,
        across_classes=selection.across_classes,
        extent_offset=selection.extent_offset,
        max_detections=selection.max_detections,
        clip_to_image=selection.clip_to_image,
        clip_keypoints=selection.clip_keypoints,
    )
    return head, levels
