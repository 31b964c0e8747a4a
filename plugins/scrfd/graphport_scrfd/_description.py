"""The description that checkpoints and ONNX files share, with the insightface client's defaults."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pydantic import BaseModel, PositiveFloat, ValidationError

from graphport.plugin import RequestError
from graphport_vision import Decoding, Detector, Level, Preprocess, Selection

# The client's own resizing and padding stand in for these steps of the evaluation pipeline.
_GEOMETRY_AND_PLUMBING = frozenset(
    {"LoadImageFromFile", "MultiScaleFlipAug", "Resize", "RandomFlip", "Pad"}
    | {"ImageToTensor", "DefaultFormatBundle", "Collect"}
)


class Normalisation(BaseModel):
    """The defaults are those of every published model, and what insightface assumes."""

    mean: tuple[float, float, float] = (127.5, 127.5, 127.5)
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (128, 128, 128)
    to_rgb: bool = True

    def __str__(self) -> str:
        return f"mean {self.mean}, std {self.std}, {'RGB' if self.to_rgb else 'BGR'}"


def read_normalisation(config: Mapping[str, Any], origin: str) -> Normalisation | None:
    """From the test pipeline. ``img_norm_cfg`` counts only without one, as it may lie unused.

    None if the config has neither.
    """
    found: Any = config
    for key in ("data", "test", "pipeline"):
        found = found.get(key) if isinstance(found, dict) else None
    steps = list(_steps(found or config.get("test_pipeline")))
    known = _GEOMETRY_AND_PLUMBING | {"Normalize"}
    if unknown := [str(step.get("type")) for step in steps if str(step.get("type")) not in known]:
        raise RequestError(
            f"The test pipeline of {origin} has a step that is not understood: {unknown[0]}.",
            f"The known steps are: {', '.join(sorted(known))}. Give a --config without it, "
            "if it does not matter.",
        )
    unnormalised = {"mean": (0, 0, 0), "std": (1, 1, 1), "to_rgb": False}
    default = unnormalised if steps else config.get("img_norm_cfg")
    if not default:
        return None
    try:
        return Normalisation.model_validate(
            next((s for s in steps if s["type"] == "Normalize"), default)
        )
    except ValidationError as error:
        raise RequestError(
            f"{origin} has a normalisation that cannot be read: {error.errors()[0]['msg']}.",
            "It needs three means and three positive deviations.",
        ) from error


def _steps(pipeline: Any) -> Iterator[Mapping[str, Any]]:
    for entry in pipeline if isinstance(pipeline, list | tuple) else ():
        step = entry if isinstance(entry, dict) else {"type": entry}
        yield step
        yield from _steps(step.get("transforms"))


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
