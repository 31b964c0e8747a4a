"""What a loader needs to describe a panoptic model, and the result that its predictor returns."""

from graphport_vision._panoptic.description import (
    QuerySegmenter,
    Segments,
    StackedSegmenter,
    StackedTrace,
)

__all__ = ["QuerySegmenter", "Segments", "StackedSegmenter", "StackedTrace"]
