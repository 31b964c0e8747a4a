"""What a loader needs to describe a panoptic model, and the result that its predictor returns."""

from graphport_vision._panoptic.description import QuerySegmenter, StackedSegmenter, StackedTrace
from graphport_vision._panoptic.result import Segments

__all__ = ["QuerySegmenter", "Segments", "StackedSegmenter", "StackedTrace"]
