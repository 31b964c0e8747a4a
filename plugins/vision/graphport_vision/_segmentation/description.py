"""A segmenter as data, and what its source must show for verification."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field, NonNegativeInt, field_validator

from graphport.plugin import RequestError, Tensors
from graphport_vision._image_model import Array, ImageModel, Preprocess

COARSE = "coarse_logits"


class Segmenter(ImageModel):
    """The description of a model whose task is "segmentation".

    Its output is "logits", [B, C, h, w], which spans the whole input at any resolution. Its
    reference is called with a BGR image and a ``Canvas``, and gives a ``SegmenterTrace``.
    """

    #: How logits are resized, as in torch's bilinear ``interpolate``.
    align_corners: bool = False
    #: For a network with one channel: a pixel is of class 1 where its sigmoid is above this.
    threshold: Annotated[float, Field(gt=0, lt=1)] | None = None
    #: In the label images of its dataset, 0 means "not labelled" and the classes start at 1.
    reduce_zero_label: bool = False
    #: How often it enlarges its logits and recomputes the least certain points, as PointRend does.
    #: If it does, ``inner_outputs`` follow the logits.
    refinements: NonNegativeInt = 0

    @field_validator("preprocess")
    @classmethod
    def _shows_the_whole_image(cls, rule: Preprocess) -> Preprocess:
        if rule.resize in ("cover", "crop-first") or rule.crop_fraction != 1:
            raise RequestError(
                "This segmenter's pre-processing crops, so no mask would cover the whole image.",
                "Take the crop out of its test pipeline.",
            )
        return rule

    @property
    def choices(self) -> list[tuple[str, str]]:
        """Names, for each refinement: the doubt [B, 1, h, w], and the cells chosen by it [B, K]."""
        return [(f"doubts_{step}", f"points_{step}") for step in range(self.refinements)]

    @property
    def inner_outputs(self) -> tuple[str, ...]:
        """For verification alone: the logits before the first choice, and then ``choices``."""
        names = [name for pair in self.choices for name in pair]
        return (COARSE, *names) if names else ()

    @property
    def cut(self) -> float | None:
        """The logit that stands for the threshold."""
        return self.threshold and math.log(self.threshold / (1 - self.threshold))


@dataclass(frozen=True)
class SegmenterTrace:
    """One image's way through the source."""

    input: Array
    #: The logits at the input's size, [1, C, H, W].
    scores: Array
    #: The source's own answer, [height, width] of the original image.
    mask: Array
    #: The description's ``inner_outputs``, by name.
    inner: Tensors = field(default_factory=dict)
