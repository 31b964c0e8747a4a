"""The anchor-free heads: boxes, masks, keypoints and rotated boxes, with fixed classes or texts."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from ultralytics.nn.modules import ImagePoolingAttn, head as heads
from ultralytics.utils import nms, ops

from graphport.plugin import Request, RequestError
from graphport_torch import altered, reference_mode
from graphport_torch.pooling import AdaptiveMaxPool
from graphport_ultralytics import _steps as steps
from graphport_ultralytics._checkpoint import Checkpoint
from graphport_vision import (
    Admission,
    Canvas,
    Decoding,
    Detections,
    Detector,
    DetectorTrace,
    Level,
    MaskDecoding,
    Rotation,
    Selection,
    SelectionOptions,
    SizeRule,
)
from graphport_vision.pose import as_pose_model

_IOU_THRESHOLD = 0.7
#: By the head's class: the branch that ends each of a level's maps.
_BOXES = {"boxes": "cv2", "scores": "cv3"}
_PROMPTED = {"boxes": "cv2", "scores": "cv4"}
_BRANCHES = {
    **dict.fromkeys(("Detect", "v10Detect"), _BOXES),
    **dict.fromkeys(("Segment", "Segment26"), _BOXES | {"mask_coefficients": "cv4"}),
    **dict.fromkeys(("OBB", "OBB26"), _BOXES | {"angles": "cv4"}),
    "Pose": _BOXES | {"keypoints": "cv4"},
    "Pose26": _BOXES | {"keypoints": "cv4_kpts"},
    **dict.fromkeys(("WorldDetect", "YOLOEDetect"), _PROMPTED),
    **dict.fromkeys(("YOLOESegment", "YOLOESegment26"), _PROMPTED | {"mask_coefficients": "cv5"}),
}


def describe(
    checkpoint: Checkpoint, request: Request, prompts: tuple[str, ...] | None
) -> dict[str, Any]:
    head = checkpoint.head
    if type(head).__name__ not in _BRANCHES:
        raise RequestError(
            f"{checkpoint.path.name} has the head {type(head).__name__}, which graphport does not "
            "convert.",
            "Export it to ONNX with ultralytics, and convert that file.",
        )
    if head.end2end:
        request.read(SelectionOptions).require_nms_free()
    largest = max(int(head.stride.max()), 32)
    detector = Detector(
        preprocess=steps.letterbox(checkpoint.size(multiple=largest), checkpoint.channels),
        size_rule=SizeRule(smallest=largest, multiple=largest),
        decoding=_decoding(head),
        selection=_selection(head),
    )
    network = _Network(checkpoint.network, detector.decoding.maps)
    with reference_mode():  # which shows now if the layers do not fit each other
        network(torch.zeros(1, checkpoint.channels, largest, largest))
    task = "rotated-detection" if detector.decoding.rotation else "detection"
    labels = prompts or checkpoint.labels(head.nc)
    parts = {"task": task, "description": detector.as_json(), "labels": labels}
    if detector.decoding.keypoint_scores and head.nc == 1:
        parts = as_pose_model(detector, _keypoint_names(checkpoint))
    return parts | {
        "network": network,
        "outputs": detector.decoding.maps,
        "reference": partial(_trace, checkpoint.network, detector),
    }


def _keypoint_names(checkpoint: Checkpoint) -> Any:
    by_class = checkpoint.attributes.get("kpt_names")
    return next(iter(by_class.values()), ()) if isinstance(by_class, dict) else ()


def _decoding(head: Any) -> Decoding:
    branches = _BRANCHES[type(head).__name__]
    count, values = head.kpt_shape if "keypoints" in branches else (0, 0)
    kinds = [name for name in branches if name != "angles"] + ["keypoint_scores"] * (values == 3)
    levels = [
        Level.model_validate(
            {"stride": stride, "priors": [(stride / 2, stride / 2, stride, stride)]}
            | {name: f"{name}_{level}" for name in kinds}
        )
        for level, stride in enumerate(head.stride.int().tolist())
    ]
    masked, rotated = "mask_coefficients" in branches, "angles" in branches
    return Decoding(
        levels=tuple(levels),
        classes=head.nc,
        bins=1 if rotated else head.reg_max,
        keypoints=count,
        keypoint_scores=values == 3,
        masks=MaskDecoding(coefficients=head.nm, kind="cropped-logits") if masked else None,
        rotation=Rotation(scaled_upright=True) if rotated else None,
    )


def _selection(head: Any) -> Selection:
    rotated, agnostic = isinstance(head, heads.OBB), isinstance(head, heads.YOLOEDetect)
    return Selection(
        score_threshold=steps.SCORE_THRESHOLD,
        admission=Admission(best_class_only=True) if agnostic or not head.end2end else None,
        iou_threshold=1 if head.end2end else _IOU_THRESHOLD,
        across_classes=agnostic and not head.end2end,
        fast=rotated,
        probiou=rotated,
        max_detections=steps.MOST_DETECTIONS,
        clip_to_image=not rotated,
        clip_keypoints=True,
    )


class _Network(nn.Module):
    """The model up to the ends of its head's branches. They stay apart, which INT8 needs."""

    def __init__(self, model: Any, names: tuple[str, ...]) -> None:
        super().__init__()
        skipped = {"_inference": lambda maps: maps["boxes"], "postprocess": lambda rows: rows}
        self.model, self._names = steps.with_head(model, **skipped), names
        for place, layer in enumerate(self.model.model):
            if isinstance(layer, ImagePoolingAttn):
                pools = nn.ModuleList(AdaptiveMaxPool(layer.k) for _ in layer.im_pools)
                parts = layer._modules | {"im_pools": pools}
                self.model.model[place] = altered(layer, _modules=parts)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        with _watching(self.model.model[-1]) as maps:
            self.model(images)
        return tuple(maps[name] for name in self._names)


@contextmanager
def _watching(head: Any) -> Iterator[dict[str, Tensor]]:
    """Gives the maps of a run, under the names and in the units of ``Decoding``."""
    maps: dict[str, Tensor] = {}
    ends = {
        f"{name}_{level}": layer
        for name, branch in _BRANCHES[type(head).__name__].items()
        for level, layer in enumerate(getattr(head, "one2one_" * head.end2end + branch))
    }
    ends |= {"prototypes": head.proto} if hasattr(head, "proto") else {}
    with ExitStack() as hooks:
        for name, layer in ends.items():
            hooks.enter_context(layer.register_forward_hook(partial(_keep, maps, name)))
        yield maps
    for level in range(head.nl):
        if isinstance(head, heads.OBB):
            boxes, angles = maps[f"boxes_{level}"], maps.pop(f"angles_{level}")
            maps[f"boxes_{level}"] = _with_angles(head, boxes, angles)
        if isinstance(head, heads.Pose):
            count, values = head.kpt_shape
            both, starts = maps[f"keypoints_{level}"], torch.arange(count) * values
            offsets = both.index_select(1, torch.stack([starts, starts + 1], 1).flatten())
            doubled = type(head).__name__ == "Pose"
            maps[f"keypoints_{level}"] = offsets * 2 - 0.5 if doubled else offsets
            if values == 3:
                maps[f"keypoint_scores_{level}"] = both.index_select(1, starts + 2)


def _keep(maps: dict[str, Tensor], name: str, layer: Any, inputs: Any, output: Tensor) -> None:
    maps[name] = output


def _with_angles(head: Any, boxes: Tensor, angles: Tensor) -> Tensor:
    """Four distances and the angle."""
    sides = list(boxes.split(head.reg_max, 1))
    if head.reg_max > 1:
        bins = torch.arange(head.reg_max, dtype=torch.float32).reshape(-1, 1, 1)
        sides = [(side.softmax(1) * bins).sum(1, keepdim=True) for side in sides]
    bounded = type(head).__name__ == "OBB"
    return torch.cat([*sides, (angles.sigmoid() - 0.25) * math.pi if bounded else angles], 1)


@reference_mode()
def _trace(model: Any, detector: Detector, image: steps.Image, canvas: Canvas) -> DetectorTrace:
    tensor, head = steps.prepare(image, canvas, detector.preprocess), model.model[-1]
    with _watching(head) as maps:
        # A one-to-one head selects at once. That is left for later, when the limit is known.
        output = steps.with_head(model, postprocess=lambda rows: rows.mT)(tensor)[0]
    prediction, prototypes = output if isinstance(output, tuple) else (output, None)
    frame, decoding = steps.Frame(canvas.size, image.shape), detector.decoding

    @reference_mode()
    def select(rule: Selection) -> Detections:
        if head.end2end:
            rows = _best(head, prediction, rule)
        else:
            rows = steps.suppress(prediction, head.nc, rule, bool(decoding.rotation))
        if decoding.masks:
            return frame.masked(rows, prototypes[0])
        if decoding.keypoints:
            return frame.poses(rows, head.kpt_shape)
        return frame.rotated(rows) if decoding.rotation else frame.detections(rows)

    return DetectorTrace(
        tensor.numpy(),
        {name: each.numpy() for name, each in maps.items()},
        select,
        {name: each.numpy() for name, each in _candidates(head, prediction.mT, decoding).items()},
    )


def _best(head: Any, prediction: Tensor, rule: Selection) -> Any:
    limited = altered(head, max_det=rule.max_detections, agnostic_nms=bool(rule.admission))
    rows = limited.postprocess(prediction.mT)
    threshold = max(rule.score_threshold, 0)
    return nms.non_max_suppression(rows, threshold, max_det=rule.max_detections, end2end=True)[0]


def _candidates(head: Any, rows: Tensor, decoding: Decoding) -> dict[str, Tensor]:
    """As the head itself has decoded them."""
    boxes, scores, extras = rows[..., :4], rows[..., 4 : 4 + head.nc], rows[..., 4 + head.nc :]
    if decoding.rotation:
        return {"boxes": torch.cat([boxes, extras], 2), "scores": scores}
    found = {"boxes": boxes if head.end2end else ops.xywh2xyxy(boxes), "scores": scores}
    if decoding.masks:
        found["mask_coefficients"] = extras
    if decoding.keypoints:
        points = extras.unflatten(2, tuple(head.kpt_shape))
        found["keypoints"] = points[..., :2]
        found |= {"keypoint_scores": points[..., 2]} if decoding.keypoint_scores else {}
    return found
