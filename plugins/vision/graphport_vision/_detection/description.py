"""A detector as data, and what its source must show for verification."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from graphport.plugin import Tensors
from graphport_vision._detection.result import Detections
from graphport_vision._image_model import Array, Data, ImageModel


class Level(Data):
    """One feature level, and the names of its maps. Each is [B, anchors x values, H, W]."""

    stride: PositiveInt
    scores: str
    boxes: str
    keypoints: str | None = None


class Decoding(Data):
    """From the network's maps to boxes and scores.

    The cell (x, y) stands for the point ((x + offset) * stride, (y + offset) * stride). A box is
    four distances from it (left, top, right, bottom) and a keypoint two offsets, all in strides.
    """

    levels: tuple[Level, ...]
    classes: PositiveInt
    anchors: PositiveInt = 1
    offset: float = 0.0
    #: With softmax there is one more channel, the last, for the background.
    activation: Literal["sigmoid", "softmax"] = "sigmoid"
    #: If above 1, a distance is the expectation of a softmax over this many bins.
    bins: PositiveInt = 1
    keypoints: NonNegativeInt = 0

    @property
    def maps(self) -> tuple[str, ...]:
        names = ((level.scores, level.boxes, level.keypoints) for level in self.levels)
        return tuple(name for group in names for name in group if name)


class Selection(Data):
    """Thresholds, and greedy NMS for each class in the input's pixels."""

    score_threshold: float
    #: Whether a score equal to the threshold is kept.
    score_inclusive: bool = False
    iou_threshold: float = Field(ge=0, le=1)
    #: Added to widths and heights in overlaps: 1 where corners count as whole pixels.
    extent_offset: Literal[0, 1] = 0
    max_detections: PositiveInt


class Detector(ImageModel):
    """The description of a model whose task is "detection".

    Its reference is called with a BGR image and a ``Canvas``, and gives a ``DetectorTrace``.
    """

    decoding: Decoding
    selection: Selection
    #: The figure that counts: AP at an overlap of 0.5, or COCO's mean over ten overlaps.
    metric: Literal["AP", "AP50"] = "AP"


@dataclass(frozen=True)
class DetectorTrace:
    """One image's way through the source. Arrays have a batch axis of length 1."""

    input: Array
    maps: Tensors
    #: boxes [1, N, 4], scores [1, N, classes] and any keypoints [1, N, P, 2], in input pixels.
    decoded: Tensors
    #: Finishes the prediction, in the pixels of the original image.
    select: Callable[[Selection], Detections]
