"""A segmenter as data, what its source shows for verification, and its result."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator

from graphport.plugin import RequestError, Tensors, TensorSpec
from graphport_onnx import Data
from graphport_vision._description import Array, ImageModel, Preprocess
from graphport_vision._names import LOGITS

COARSE = "coarse_logits"


class Windows(Data):
    """A sliding window's height and width, and its steps. The last one ends with the input."""

    size: tuple[PositiveInt, PositiveInt]
    stride: tuple[PositiveInt, PositiveInt]


class Segmenter(ImageModel):
    """The description of a model whose task is "segmentation".

    Its output is "logits", [B, C, h, w], which spans the whole input at any resolution. Its
    reference is called with a BGR image and a ``Canvas``, and gives a ``SegmenterTrace``.
    """

    module_outputs = (
        TensorSpec(
            name=LOGITS, dtype="float32", shape=("B", "classes", "h", "w"), meaning="logits"
        ),
    )

    final_operators = frozenset({"ArgMax"})

    #: How logits are resized, as in torch's bilinear ``interpolate``.
    align_corners: bool = False
    #: For a network with one channel: a pixel is of class 1 where its sigmoid is above this.
    threshold: Annotated[float, Field(gt=0, lt=1)] | None = None
    #: In the label images of its dataset, 0 means "not labelled" and the classes start at 1.
    reduce_zero_label: bool = False
    #: How often it enlarges its logits and recomputes the least certain points, as PointRend does.
    #: If it does, ``inner_outputs`` follow the logits.
    refinements: NonNegativeInt = 0
    #: Where the network itself slides a window over its input, and averages the logits.
    windows: Windows | None = None

    @classmethod
    def for_module(cls, classes: int) -> tuple[dict[str, Any], int]:
        return ({"threshold": 0.5}, 2) if classes == 1 else ({}, classes)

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


@dataclass(frozen=True, eq=False)
class Segmentation:
    """The class of each pixel of one image."""

    #: Labels, int32 [height, width] of the original image.
    mask: Array
    #: The name of each class, by label.
    class_names: tuple[str, ...] = ()

    def areas(self) -> dict[int, int]:
        """The number of pixels of each label that occurs, largest first."""
        import numpy as np  # not at the top, since every command imports this package

        counts = np.bincount(self.mask.ravel())
        order = np.argsort(-counts, kind="stable").tolist()
        return {label: int(counts[label]) for label in order if counts[label]}

    def name(self, label: int) -> str:
        """The name of a class.

        Args:
            label: A value of the mask.
        """
        return self.class_names[label] if label < len(self.class_names) else str(label)

    def to_json(self) -> dict[str, Any]:
        """The mask is given as runs of one label, row by row."""
        import numpy as np

        pixels = self.mask.ravel()
        starts = np.flatnonzero(np.diff(pixels, prepend=-1))
        return {
            "classes": [
                {"label": label, "name": self.name(label), "pixels": count}
                for label, count in self.areas().items()
            ],
            "mask": {
                "size": list(self.mask.shape),
                "labels": pixels[starts].tolist(),
                "lengths": np.diff(starts, append=pixels.size).tolist(),
            },
        }

    def lines(self) -> list[str]:
        return [
            f"{count / self.mask.size:6.1%}  {self.name(label)}"
            for label, count in self.areas().items()
        ]
