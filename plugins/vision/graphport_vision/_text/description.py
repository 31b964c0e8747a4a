"""Text models as data. A reference makes a ``MapsTrace`` of a BGR image and a ``Canvas``."""

from __future__ import annotations

from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from graphport_vision._image_model import Data, ImageModel
from graphport_vision._options import Form

TEXT_MAP, CHARACTER_SCORES = "text_map", "character_scores"


class Outlining(Data):
    """From a map of shrunken text to polygons, as in differentiable binarisation."""

    #: The contours of what lies above this are taken, up to a number.
    threshold: float = Field(ge=0, le=1)
    most_contours: PositiveInt
    #: Each is simplified, to within this share of its length. It must keep four points.
    tolerance: NonNegativeFloat
    #: The map's mean inside is the score, and must be at least this.
    least_score: float
    #: It is then widened by this times its area over its length, with round corners.
    growth: NonNegativeFloat
    #: quad: the smallest rectangle around it, if both sides are at least ``least_side``.
    shape: Literal["quad", "polygon"]
    least_side: NonNegativeFloat = 0


class TextDetector(ImageModel):
    """A model whose task is "text-detection". Its output is "text_map" [B, H, W], from 0 to 1."""

    outputs: Form = "raw"
    outlining: Outlining


class LineWidth(Data):
    """An image keeps its shape: its width is rounded up, limited, and rounded to a multiple."""

    least: NonNegativeInt = 0
    most: PositiveInt | None = None
    multiple: PositiveInt = 1


class TextRecogniser(ImageModel):
    """A model whose task is "text-recognition".

    Its output is "character_scores" [B, steps, characters], and the best at each step is taken.
    """

    outputs: Form = "raw"
    characters: tuple[str, ...]
    #: CTC: a character that the step before has too is dropped.
    merges_repeats: bool = False
    #: These are dropped then, and the text stops before ``end``.
    skipped: tuple[NonNegativeInt, ...] = ()
    end: NonNegativeInt | None = None
    #: None: images are stretched to the input's size.
    line_width: LineWidth | None = None
