"""Applying a request, and what the backend can take, to a detector."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from graphport.plugin import Capabilities, Extent, Model, Plan, Request, RequestError, note
from graphport_onnx import Selection
from graphport_vision._detection import MaskOptions, NmsOptions, SelectionOptions, ShortcutOptions
from graphport_vision._detection.description import Detector
from graphport_vision._plan import plan_images, with_padding

# The plain form's time and memory grow with the square of its candidates.
_USUAL_PLAIN, _MAX_PLAIN = 2000, 10_000
# The operator then takes a list of pairs. From this many on, mmcv too stops crossing classes.
_USUAL_ACROSS_CLASSES = 10_000
_NEEDS = {"standard": "NonMaxSuppression", "plain": "Loop"}


def plan(
    model: Model,
    request: Request,
    batch: Extent | None,
    capabilities: Capabilities,
    kind: type[Detector] = Detector,
) -> Plan:
    detector = kind.model_validate(model.description)
    suppresses = detector.selection.iou_threshold < 1 and not detector.decoding.has_builtin_nms
    own = detector.selection.model_dump(include=set(SelectionOptions.model_fields))
    given = request.read(SelectionOptions).model_dump(exclude_none=True)
    asked = request.given.get("outputs")
    final = capabilities.postprocessing and (asked or detector.outputs) == "final"
    sorts = "TopK" not in capabilities.unsupported_operators
    if final and not (sorts and (not suppresses or _forms(detector, capabilities))):
        cause = f"The backend cannot take {'NMS' if suppresses else 'TopK'} in the graph"
        if asked:
            raise RequestError(f"{cause}.", "Use --outputs decoded.")
        note(f"{cause}, so its outputs are decoded; `run` does the rest.")
        detector, final = detector.model_copy(update={"outputs": "decoded"}), False

    nms = request.read(NmsOptions)
    if nms.max_per_class:
        _require_class_limit(detector)
        given["max_per_class"] = nms.max_per_class
    if detector.selection.max_per_class:
        own["max_per_class"] = detector.selection.max_per_class
    if detector.decoding.has_builtin_nms:
        _require_builtin_nms(detector.selection, given, nms)
    elif final:
        given |= _graph_nms(detector, nms, capabilities)
        own |= {"nms": given["form"], "max_candidates": given["max_candidates"]}
    elif nms.nms:
        raise RequestError(
            "--nms does not apply to a graph that stops before NMS.", "Leave it out."
        )
    elif nms.max_candidates:
        given["max_candidates"] = nms.max_candidates
    own |= {"pad_to_stride": detector.pad_to_stride, "select_first": detector.selection.first}
    shortcuts = request.read(ShortcutOptions).model_dump(exclude_unset=True)
    obstacle = _select_first_obstacle(detector, final, capabilities)
    if obstacle and shortcuts.get("select_first"):
        raise RequestError(f"--select-first is not available: {obstacle}.", "Leave it out.")
    given["first"] = shortcuts.get("select_first", detector.selection.first)
    if obstacle and given["first"]:
        note(f"The source's --select-first is left out: {obstacle}.")
        given["first"] = own["select_first"] = False
    detector = detector.model_copy(
        update={"selection": detector.selection.model_copy(update=given)}
    )
    padding = shortcuts.get("pad_to_stride", detector.pad_to_stride)
    if padding or detector.pad_to_stride:
        detector, request = with_padding(detector, request, capabilities, to_stride=padding)
    if masks := detector.decoding.masks:
        own["full_size_masks"] = masks.full_size and final
    detector = _with_mask_size(detector, request.read(MaskOptions), final)
    return plan_images(detector, request, batch, capabilities, **own)


def _require_class_limit(detector: Detector) -> None:
    decoding, rule = detector.decoding, detector.selection
    if decoding.masks or decoding.has_builtin_nms or rule.soft or rule.across_classes:
        raise RequestError(
            "--max-per-class needs a model with plain NMS for each class, and with no masks.",
            "Leave it out. --max-detections limits all classes together.",
        )


def _require_builtin_nms(built: Selection, given: Mapping[str, Any], nms: NmsOptions) -> None:
    why = "This network does its own NMS, before its last steps"
    if nms.max_candidates not in (None, built.max_candidates) or nms.nms not in (None, built.form):
        raise RequestError(
            f"{why}, in the {built.form} form, so --nms and --max-candidates cannot change it.",
            "Leave them out. With the checkpoint itself as the source, --nms applies.",
        )
    overlap, most = built.iou_threshold, built.max_detections
    if given.get("iou_threshold", overlap) != overlap or given.get("max_detections", most) > most:
        raise RequestError(
            f"{why}: with an IoU threshold of {overlap}, and up to {most} detections.",
            "Convert the checkpoint itself to change these. Matrix NMS has no IoU threshold.",
        )


def _with_mask_size(detector: Detector, asked: MaskOptions, final: bool) -> Detector:
    rule = detector.decoding.masks
    if asked.full_size_masks and not (rule and not rule.spans_box and final):
        why = "the graph stops before NMS"
        if final:
            why = "each mask spans its own box" if rule else "this model has no masks"
        raise RequestError(f"--full-size-masks is not available: {why}.", "Leave it out.")
    if rule is None:
        return detector
    full = asked.full_size_masks if asked.model_fields_set else rule.full_size and final
    masks = rule.model_copy(update={"full_size": bool(full)})
    decoding = detector.decoding.model_copy(update={"masks": masks})
    return detector.model_copy(update={"decoding": decoding})


def _select_first_obstacle(
    detector: Detector, final: bool, capabilities: Capabilities
) -> str | None:
    rules = detector.selection.admission
    if not final:
        return "the graph stops before NMS"
    if detector.decoding.rows:
        return "this network decodes its candidates itself"
    if _plain_only(detector):
        return "rotated and soft NMS take a fixed number of candidates"
    if detector.decoding.abrupt or detector.decoding.coder == "corners":
        return "this network decodes its boxes itself"
    if "NonZero" in capabilities.unsupported_operators or not capabilities.dynamic_shapes:
        return "the backend does not support shapes that depend on the data"
    if detector.decoding.activation == "softmax" or (rules and rules.peak_window > 1):
        return "this model's scores depend on other classes or cells"
    return None


def _plain_only(detector: Detector) -> bool:
    return bool(detector.decoding.rotation or detector.selection.soft)


def _forms(detector: Detector, capabilities: Capabilities) -> list[str]:
    forms = ["plain"] if _plain_only(detector) else _NEEDS
    return [form for form in forms if _NEEDS[form] not in capabilities.unsupported_operators]


def _graph_nms(detector: Detector, asked: NmsOptions, capabilities: Capabilities) -> dict[str, Any]:
    """The form of the NMS, and its limit."""
    selection, top_k = detector.selection, capabilities.max_top_k
    forms = _forms(detector, capabilities) or [selection.form]  # none is needed at an IoU of 1
    if _plain_only(detector) and asked.nms == "standard":
        raise RequestError(
            "ONNX's NonMaxSuppression takes no rotated boxes, and cannot do soft NMS.",
            "Use --nms plain, or leave it out.",
        )
    liked = [each for each in forms if _NEEDS[each] not in capabilities.avoided_operators] or forms
    form = asked.nms or (selection.form if selection.form in liked else liked[0])
    if form not in forms:
        raise RequestError(
            f"The backend has no {_NEEDS[form]} operator, which --nms {form} needs.",
            f"Use --nms {forms[0]}, or leave it out.",
        )
    most = min(top_k or _MAX_PLAIN, _MAX_PLAIN) if form == "plain" else top_k
    if most and (asked.max_candidates or 0) > most:
        raise RequestError(
            f"Here the {form} NMS takes {most} candidates at most, not {asked.max_candidates}.",
            "Give a lower --max-candidates, or use --outputs decoded, which leaves NMS "
            "to the host.",
        )
    rules = selection.admission
    by_factor = rules and rules.before_factor and detector.decoding.keep_factors
    if rules and by_factor and top_k and (rules.limit or 0) > top_k:
        raise RequestError(
            f"The model ranks {rules.limit} candidates by their class scores before NMS, "
            f"and the backend can rank {top_k}.",
            "Lower the model's own limit (nms_pre), or use --outputs decoded.",
        )

    cap = asked.max_candidates or (selection.max_candidates if form == selection.form else None)
    cap = cap or (_USUAL_PLAIN if form == "plain" else None)
    cap = cap or (_USUAL_ACROSS_CLASSES if selection.across_classes else None)
    cap = min(filter(None, (cap, most)), default=None)
    limited = rules and rules.limit and not rules.limit_per_level and rules.limit <= (cap or 0)
    limited = limited and not (rules and (rules.limit_boxes or rules.limit_per_class))
    limited = limited or (selection.iou_threshold == 1 and selection.max_detections <= (cap or 0))
    if cap and not asked.max_candidates and not limited:
        note(
            f"The {form} NMS takes an image's {cap} best candidates (--max-candidates). "
            "Where more pass the threshold, the lowest detections are left out."
        )
    return {"form": form, "max_candidates": cap}
