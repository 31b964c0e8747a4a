"""A detector's file, with the NMS that its layout usually gets."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphport.plugin import Request, RequestError, Tensors
from graphport_layouts._facts import Facts
from graphport_layouts._file import ImageFile
from graphport_layouts._layouts import Layout, find_layout
from graphport_layouts._rows import RowMaker
from graphport_vision import Admission, Decoding, MaskDecoding, Rotation, Rows, SelectionOptions

_YOLO = {
    "score_threshold": 0.25,
    "max_detections": 300,
    "admission": Admission(best_class_only=True),
}
_SELECTIONS: dict[str, dict[str, Any]] = {
    "yolov5": _YOLO | {"iou_threshold": 0.45, "max_detections": 1000},
    "yolov8": _YOLO | {"iou_threshold": 0.7, "clip_keypoints": True},
    "yolov10": {"score_threshold": 0.25, "max_detections": 300},
    "rt-detr": {"score_threshold": 0.25, "max_detections": 300, "clip_to_image": False},
    "dets-labels": {"score_threshold": 0, "max_detections": 300},
    "boxes-scores": {"score_threshold": 0.05, "iou_threshold": 0.5, "max_detections": 300},
}
_ROTATED = {"fast": True, "probiou": True, "clip_to_image": False}


def detector_keys(
    file: ImageFile, facts: Facts, images: Any, seen: Sequence[Tensors], request: Request
) -> tuple[Layout, dict[str, Any]]:
    """The keys of its description. ``seen`` are the file's outputs for some photos."""
    assert facts.layout
    layout = find_layout(facts.layout, seen, facts)
    classes, inner_iou = layout.scores.end - layout.scores.start, None
    selection = {"iou_threshold": 1, "clip_to_image": True, **_SELECTIONS[facts.layout]}
    selection |= {**facts.selection, **(_ROTATED if layout.angle else {})}
    if layout.labels:
        counted, inner_iou = _own_nms(file, images)
        # ultralytics' NMS takes all classes as one, with their boxes moved apart.
        classes = len(facts.labels) if facts.labels and counted in (None, 1) else counted or 0
        if not classes:
            raise RequestError(
                f"{file.path} does not show how many classes it has.", "Name them with --labels."
            )
        asked = request.read(SelectionOptions).max_detections
        selection["max_detections"] = asked or selection["max_detections"]
    coefficients = layout.mask_coefficients
    decoding = Decoding(
        rows=Rows(finished_at=inner_iou),
        classes=classes,
        keypoints=facts.keypoints[0],
        keypoint_scores=facts.keypoints[1] == 3,
        masks=coefficients
        and MaskDecoding(coefficients=coefficients.end - coefficients.start, kind="cropped-logits"),
        rotation=layout.angle and Rotation(scaled_upright=True),
    )
    return layout, {"decoding": decoding, "selection": selection}


def row_maker(layout: Layout, detector: Any, facts: Facts, outputs: Tensors) -> RowMaker:
    flat = frozenset(name for name, each in outputs.items() if each.ndim == 2)
    return RowMaker(layout, detector, facts.keypoints[1], flat)


def _own_nms(file: ImageFile, images: Any) -> tuple[int | None, float]:
    """The number of classes and the IoU threshold of the file's last NMS, if it has one."""
    for node in reversed(file.model.network.graph.node):
        if node.op_type == "TRTBatchedNMS":
            given = {each.name: each for each in node.attribute}
            return given["num_classes"].i if "num_classes" in given else None, given[
                "iou_threshold"
            ].f
        if node.op_type == "NonMaxSuppression" and len(node.input) > 3 and node.input[3]:
            inner = file.inner([node.input[1], node.input[3]], images)
            return inner[node.input[1]].shape[1], inner[node.input[3]].item()
    return None, 1
