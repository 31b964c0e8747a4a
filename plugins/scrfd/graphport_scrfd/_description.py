"""The description that checkpoints and ONNX files share, with the insightface client's defaults."""

from __future__ import annotations

from collections.abc import Sequence

from graphport_scrfd._normalisation import Normalisation
from graphport_vision import Decoding, Detector, Level, Preprocess, Selection

KEYPOINTS = 5
SIZE = (640, 640)
#: Anchors in a cell, by strides. insightface tells models apart by their number of outputs alone.
CLIENT_LAYOUTS: dict[tuple[int, ...], int] = {(8, 16, 32): 2, (8, 16, 32, 64, 128): 1}
# The client has no limit, but a graph needs one. The fullest WIDER FACE photos stay below it.
_MAX_DETECTIONS = 1000


def usual_labels(strides: Sequence[int], anchors: int) -> tuple[str, ...]:
    return ("person",) if (len(strides), anchors) == (5, 1) else ("face",)


def describe(
    strides: Sequence[int],
    anchors: int,
    labels: tuple[str, ...],
    normalisation: Normalisation,
    *,
    keypoints: bool,
    sigmoid: bool = True,
    bins: int = 1,
    size: tuple[int, int] = SIZE,
) -> Detector:
    levels = tuple(
        Level(
            stride=stride,
            priors=((0, 0, stride, stride),) * anchors,
            scores=f"class_map_{stride}",
            boxes=f"box_map_{stride}",
            keypoints=f"keypoint_map_{stride}" if keypoints else None,
        )
        for stride in strides
    )
    return Detector(
        preprocess=Preprocess(
            size=size,
            resize="fit-truncated",
            color_order="RGB" if normalisation.to_rgb else "BGR",
            mean=normalisation.mean,
            std=normalisation.std,
        ),
        decoding=Decoding(
            levels=levels,
            classes=len(labels),
            activation="sigmoid" if sigmoid else "softmax",
            bins=bins,
            keypoints=KEYPOINTS if keypoints else 0,
        ),
        selection=Selection(
            score_threshold=0.5,
            score_inclusive=True,
            iou_threshold=0.4,
            extent_offset=1,
            max_detections=_MAX_DETECTIONS,
        ),
        metric="AP50" if labels == ("face",) else "AP",
    )
