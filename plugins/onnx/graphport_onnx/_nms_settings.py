"""The settings of a graph's NMS, as bundles store them. mmdeploy's files have these too."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt


class Data(BaseModel):
    """Base of the parts of a description: frozen, validated, and stored in the manifest."""

    # A key that is not understood could be a step that would then be dropped.
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json")


class Admission(Data):
    """The pre-NMS filter: which candidates pass, beside the threshold. Rules apply in order."""

    #: The factor must be at least this.
    factor_threshold: float | None = None
    best_class_only: bool = False
    #: The score must be the highest of its class in a square of this many cells.
    peak_window: PositiveInt = 1
    #: The score threshold and the limit go by the class score, before the factor multiplies it.
    before_factor: bool = False
    #: Only this many of the best pairs of box and class, in all, on each level or of each class.
    limit: PositiveInt | None = None
    limit_per_level: bool = False
    limit_per_class: bool = False
    #: The limit counts boxes, each by its best class, and not pairs.
    limit_boxes: bool = False
    drop_empty_boxes: bool = False
    #: The last class is a padding prompt, and is no candidate. This rule comes before the others.
    drop_last_class: bool = False


class SoftNms(Data):
    """A detection lowers the scores of the boxes that it overlaps, where NMS would drop them."""

    #: linear: by 1 - IoU, from the IoU threshold up. gaussian: by exp(-IoU squared / sigma).
    method: Literal["linear", "gaussian"]
    sigma: float = Field(0.5, gt=0)
    #: A box whose score falls below this is dropped.
    least_score: float = Field(0, ge=0, le=1)


class Voting(Data):
    """A detection's box becomes the mean of the admitted boxes of its class that overlap it.

    Each weighs its score times exp(-(1 - IoU) squared / variance).
    """

    variance: float = Field(gt=0)
    least_overlap: float = Field(ge=0, le=1)


class Selection(Data):
    """The NMS configuration: thresholds, and greedy NMS for each class in the input's pixels."""

    score_threshold: float
    #: Whether a score equal to the threshold is kept.
    score_inclusive: bool = False
    admission: Admission | None = None
    #: At 1 nothing is suppressed.
    iou_threshold: float = Field(ge=0, le=1)
    #: A box suppresses those of other classes too.
    across_classes: bool = False
    #: Fast NMS, for rotated boxes: a box that is itself suppressed still suppresses others.
    fast: bool = False
    #: The overlap of rotated boxes is their ProbIoU.
    probiou: bool = False
    soft: SoftNms | None = None
    voting: Voting | None = None
    #: Added to widths and heights in overlaps: 1 where corners count as whole pixels.
    extent_offset: Literal[0, 1] = 0
    max_detections: PositiveInt
    #: Of each class, only this many of NMS's best go on. The source need not know this limit.
    max_per_class: PositiveInt | None = None
    #: How a graph does NMS: with the standard operator, or with plain ones of static shapes.
    form: Literal["standard", "plain"] = "standard"
    #: Only this many of the best admitted pairs of box and class enter NMS. It is a limit of the
    #: graph's, which the source need not know: it only ever cuts the end off the detections.
    max_candidates: PositiveInt | None = None
    #: The graph decodes only the cells at which a class score passes the threshold.
    first: bool = False
    #: Boxes are finally clipped to the original image. Only the host knows it, and does this.
    clip_to_image: bool = False
    clip_keypoints: bool = False
