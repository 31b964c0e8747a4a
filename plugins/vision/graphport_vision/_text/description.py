"""Text models as data, and their results. A reference gives a ``MapsTrace``."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import compress
from typing import Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from graphport_onnx import Data
from graphport_vision._description import Array, MapsModel
from graphport_vision._detection.description import Detections, Detector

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


class Growing(Data):
    """From maps of logits to polygons, as in PSENet and PANet. The first map is the text's.

    Each connected part of the kernel grows over the text, pixel by pixel, first come first served.
    """

    #: The channel of the kernel. It and the text are where their chances are above these.
    kernel: int
    kernel_threshold: float = Field(ge=0, le=1)
    text_threshold: float = Field(ge=0, le=1)
    least_kernel_area: NonNegativeInt = 0
    #: If set, the channels after the kernel's are a vector, which must be this near its mean.
    reach: NonNegativeFloat | None = None
    #: A region needs this area and a mean chance above that: both, or with ``either`` one.
    least_area: NonNegativeFloat
    least_score: float
    either: bool = False
    shape: Literal["quad", "polygon"]
    #: The pixels of the input for each of the maps'.
    stride: PositiveFloat


class Disks(Data):
    """From TextSnake's maps to polygons: disks are laid along the middle of each centre line.

    The maps are the logits of text and of its centre, a direction's sine and cosine, and a radius.
    """

    #: The centre is where the product of the two chances is above this, in parts of that area.
    centre_threshold: float = Field(ge=0, le=1)
    least_area: NonNegativeFloat
    #: Each radius is multiplied by this.
    growth: NonNegativeFloat
    #: Disks whose centres are within this share of their two radii become their mean.
    merging: NonNegativeFloat


class TextDetector(MapsModel):
    """A model whose task is "text-detection".

    Its output is "text_map": chances [B, H, W] for an ``Outlining``, and else [B, maps, h, w].
    """

    outlining: Outlining | Growing | Disks


class TextInstances(Detector):
    """A model whose task is "text-instance-detection": each contour of each mask is a polygon."""

    module_outputs = ()

    shape: Literal["quad", "polygon"]


class LineWidth(Data):
    """An image keeps its shape: its width is rounded up, limited, and rounded to a multiple."""

    least: NonNegativeInt = 0
    most: PositiveInt | None = None
    multiple: PositiveInt = 1
    #: The rest of the input is padding.
    padded: bool = False


class TextRecogniser(MapsModel):
    """A model whose task is "text-recognition".

    Its output is "character_scores" [B, steps, characters], and the best at each step is taken.
    """

    characters: tuple[str, ...]
    #: CTC: a character that the step before has too is dropped.
    merges_repeats: bool = False
    #: These are dropped then, and the text stops before ``end``.
    skipped: tuple[NonNegativeInt, ...] = ()
    end: NonNegativeInt | None = None
    #: None: images are stretched to the input's size.
    line_width: LineWidth | None = None
    #: The network has the second input "image_sizes".
    image_sizes: bool = False


@dataclass(frozen=True, eq=False)
class TextRegions:
    """Where one image has text, best first, in that image's pixels."""

    #: Each is [points, 2]: x, y.
    polygons: tuple[Array, ...]
    scores: Array

    def __len__(self) -> int:
        return len(self.scores)

    def above(self, score: float) -> TextRegions:
        """The regions from that score up.

        Args:
            score: The lowest that is kept.
        """
        keep = self.scores >= score
        return TextRegions(tuple(compress(self.polygons, keep)), self.scores[keep])

    def to_json(self) -> dict[str, Any]:
        rows = zip(self.polygons, self.scores.tolist(), strict=True)
        return {"regions": [{"polygon": each.tolist(), "score": score} for each, score in rows]}

    def lines(self) -> list[str]:
        return [
            f"{score:.3f}  {len(each)} points in "
            f"[{', '.join(f'{side:.1f}' for side in (*each.min(0), *each.max(0)))}]"
            for each, score in zip(self.polygons, self.scores, strict=True)
        ] or ["nothing found"]


@dataclass(frozen=True, eq=False)
class Text:
    """What one image says."""

    text: str
    #: Of each character. A token for an unknown one counts as one.
    scores: Array

    @property
    def score(self) -> float:
        """The mean of the scores; 0 for no text."""
        return float(self.scores.mean()) if len(self.scores) else 0.0

    def to_json(self) -> dict[str, Any]:
        return {"text": self.text, "score": self.score, "scores": self.scores.tolist()}

    def lines(self) -> list[str]:
        return [f"{self.score:.3f}  {self.text}" if self.text else "nothing found"]


@dataclass(frozen=True, eq=False)
class InstanceRegions(TextRegions):
    #: The boxes whose masks were outlined. The accuracy budget scores these.
    instances: Detections
