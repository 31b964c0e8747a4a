"""A panoptic model that is a detector with masks, and a map of stuff."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from graphport.plugin import Case, Observation, Tensors
from graphport_vision._detection.compare import gaps_in_limits
from graphport_vision._detection.description import DetectorTrace
from graphport_vision._detection.rows import RowsAdapter
from graphport_vision._image_model import Array
from graphport_vision._panoptic.description import STUFF_LOGITS, StackedSegmenter
from graphport_vision._panoptic.merge import merge_stack
from graphport_vision._panoptic.result import Segments
from graphport_vision._panoptic.scoring import ScoresSegments
from graphport_vision._panoptic.segments import compare_segments, record_of


class StackAdapter(ScoresSegments, RowsAdapter):
    described = StackedSegmenter
    model: StackedSegmenter

    def interpret(self, outputs: Tensors, sample: Tensors) -> Segments:
        return self._merged(outputs, sample)[0]

    def source_result(self, reference: Any, image: Array, sample: Tensors) -> Segments:
        trace = self.trace(reference, Case("", image, sample, keep=False))
        return replace(self._source_segments(trace, sample), class_names=self.labels)

    def observe(self, outputs: Tensors, probed: Tensors | None, sample: Tensors) -> Observation:
        return _with(super().observe(outputs, probed, sample), *self._merged(outputs, sample))

    def compare(
        self, step: str, expected: Tensors, actual: Tensors, sample: Tensors
    ) -> tuple[int, str | None]:
        """The segments count where the detections are the same, with no tie among them."""
        count, fault = super().compare(step, expected, actual, sample)
        if (
            step != "results"
            or fault
            or not len(expected["scores"]) == len(actual["scores"]) == count
        ):
            return count, fault
        scale = np.tile(sample["scale"], 2)
        sides = [each for s in (expected, actual) for each in (s["boxes"] * scale, s["scores"])]
        in_one_order = (gaps_in_limits(*sides) <= 1).all()
        return compare_segments(expected, actual) if in_one_order else (count, None)

    def _expected(self, trace: DetectorTrace, sample: Tensors) -> Observation:
        segments = self._source_segments(trace, sample)
        return _with(super()._expected(trace, sample), segments, tied=False)

    def _source_segments(self, trace: DetectorTrace, sample: Tensors) -> Segments:
        if merge := getattr(trace, "merge", None):
            segments: Segments = merge(self.model.selection)
            return segments
        found = trace.select(self.model.selection)
        return merge_stack(found, trace.maps[STUFF_LOGITS][0], sample, self.model)[0]

    def _merged(self, outputs: Tensors, sample: Tensors) -> tuple[Segments, bool]:
        found = super().interpret(outputs, sample)
        return merge_stack(found, outputs[STUFF_LOGITS][0], sample, self.model)


def _with(seen: Observation, segments: Segments, tied: bool) -> Observation:
    results = {**seen.results["results"], **record_of(segments, tied)}
    return replace(seen, results={**seen.results, "results": results})
