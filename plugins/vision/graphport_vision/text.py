"""What a loader needs to describe a text model, and the results that its predictors return."""

from graphport_vision._text.description import (
    Disks,
    Growing,
    LineWidth,
    Outlining,
    Text,
    TextDetector,
    TextInstances,
    TextRecogniser,
    TextRegions,
)

__all__ = [
    "Disks",
    "Growing",
    "LineWidth",
    "Outlining",
    "Text",
    "TextDetector",
    "TextInstances",
    "TextRecogniser",
    "TextRegions",
]
