"""Planning, reading and verifying the two kinds of panoptic model."""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from graphport.plugin import (
    Adapter,
    Capabilities,
    Case,
    Extent,
    Model,
    Observation,
    Plan,
    Request,
    RequestError,
    Tensors,
)
from graphport_vision._adapter import TIE, MapsAdapter, Predict
from graphport_vision._description import Array, MapsTrace, leeway_of
from graphport_vision._detection import NmsOptions, SelectionOptions, plan as detection
from graphport_vision._detection.compare import error_ratios
from graphport_vision._detection.description import DetectorTrace
from graphport_vision._detection.rows import RowsAdapter
from graphport_vision._panoptic.description import (
    MASK_FEATURES,
    QUERY_LOGITS,
    QUERY_MASKS,
    STUFF_LOGITS,
    QuerySegmenter,
    Segments,
    StackedSegmenter,
)
from graphport_vision._panoptic.metrics import PanopticLabels, score_segments
from graphport_vision._panoptic.segments import (
    AMBIGUOUS,
    compare_segments,
    draw_segments,
    merge_queries,
    merge_stack,
    record_of,
)
from graphport_vision._plan import plan_images

_QUERIES, _OUTPUTS = "queries", (QUERY_LOGITS, QUERY_MASKS)
_TOLERANCE, _KEPT_CELLS = 1e-4, 64
# Where the choices differ and the source is not at hand: half of the queries must lie within this
# share of the peak, and no more than this share of the pixels may be in other segments.
_MOVED, _MOVED_PIXELS = 1e-2, 0.02


def plan(model: Model, request: Request, batch: Extent | None, capabilities: Capabilities) -> Plan:
    if "decoding" in model.description:
        return detection.plan(model, request, batch, capabilities, StackedSegmenter)
    segmenter = QuerySegmenter.model_validate(model.description)
    own = {"score_threshold": segmenter.score_threshold}
    given = request.read(SelectionOptions).model_dump(exclude_none=True)
    for name in (given.keys() | request.read(NmsOptions).model_fields_set) - own.keys():
        raise RequestError(
            f"--{name.replace('_', '-')} does not apply: this model has no NMS.", "Leave it out."
        )
    return plan_images(segmenter.model_copy(update=given), request, batch, capabilities, **own)


def adapter(description: Mapping[str, Any], labels: Sequence[str], request: Request) -> Adapter:
    kind = StackAdapter if "decoding" in description else QueryAdapter
    return kind(description, labels, request)


class _SegmentsMixin:
    """What both adapters do with a finished result."""

    labels: tuple[str, ...]

    def recorded_result(self, record: Tensors) -> Segments:
        labels = record["segment_labels"]
        return Segments(record["segments"], labels, labels < 0, self.labels)  # things draw alike

    def draw(self, picture: Image.Image, result: Any) -> None:
        draw_segments(picture, result)

    def annotated(self, folder: Path, annotations: Path) -> Sequence[Path]:
        return list(PanopticLabels(self.labels, folder, annotations).images)

    def score(self, predict: Predict, images: Path, annotations: Path) -> Mapping[str, float | int]:
        return score_segments(predict, self.labels, images, annotations)


class QueryAdapter(_SegmentsMixin, MapsAdapter[QuerySegmenter]):
    """For a model whose queries each have a class and a mask.

    Where queries attend only inside their masks, rounding tips a few cells in or out, and all that
    follows moves a little. The source is then run again with the model's choices, which must differ
    from its own by ties alone.
    """

    described = QuerySegmenter

    def __init__(
        self, description: Mapping[str, Any], labels: Sequence[str], request: Request
    ) -> None:
        super().__init__(description, labels, request)
        self.maps = (MASK_FEATURES,) if self.model.choices else _OUTPUTS
        #: The case that the source has run last, with its replays by their choices.
        self._last_trace: tuple[Tensors, MapsTrace, dict[int, MapsTrace]] | None = None

    def interpret(self, outputs: Tensors, sample: Tensors) -> Segments:
        return merge_queries(outputs, sample, self.model, self.labels)[0]

    def source_result(self, reference: Any, image: Array, sample: Tensors) -> Segments:
        segments: Segments = super().source_result(reference, image, sample)
        return replace(segments, class_names=self.labels)

    def trace(self, reference: Any, case: Case) -> MapsTrace:
        if callable(reference):
            trace: MapsTrace = reference(
                case.item, self.canvas(case.sample), self.model.score_threshold
            )
            if not case.as_actual:
                self._last_trace = (case.sample, trace, {})
            return trace
        return super().trace(reference, case)

    @property
    def taps(self) -> Sequence[str]:
        return tuple(dict.fromkeys((*super().taps, *self.model.maps)))

    def record(self, result: Segments, maps: Tensors, sample: Tensors) -> Mapping[str, Array]:
        _, tied, ambiguous = merge_queries(maps, sample, self.model, self.labels)
        found = record_of(result, tied) | {AMBIGUOUS: ambiguous}
        if not self.model.choices or MASK_FEATURES not in maps:
            return found
        choices = b"".join(np.packbits(maps[name] < 0).tobytes() for name in self.model.attention)
        masks = maps[QUERY_MASKS][0].reshape(maps[QUERY_MASKS].shape[1], -1)
        return found | {
            "choices": np.array(zlib.crc32(choices)),
            QUERY_LOGITS: maps[QUERY_LOGITS][0],
            QUERY_MASKS: masks[:, np.linspace(0, masks.shape[1] - 1, _KEPT_CELLS).astype(int)],
        }

    def expect(self, reference: Any, case: Case) -> Observation:
        trace = self.trace(reference, case)
        blocked = self._blocked(trace.maps) if case.as_actual else {}
        return _with_queries(self._expected(trace, case.sample), blocked)

    def observe(self, outputs: Tensors, probed: Tensors | None, sample: Tensors) -> Observation:
        return _with_queries(super().observe(outputs, probed, sample), self._blocked(probed or {}))

    def _blocked(self, maps: Tensors) -> Tensors:
        """The actual side of a comparison shows its choices, for the source to repeat."""
        return {name: maps[name] < 0 for name in self.model.attention if name in maps}

    def compare(
        self, step: str, expected: Tensors, actual: Tensors, sample: Tensors
    ) -> tuple[int, str | None]:
        exact = not self.model.choices or expected.get("choices", -1) == actual.get("choices")
        live = self._last_trace if self._last_trace and self._last_trace[0] is sample else None
        if not exact and live and live[1].replay and "choices" in actual:
            blocked = {name: actual[name] for name in self.model.attention}
            if (key := int(actual["choices"])) not in live[2]:
                live[2][key] = live[1].replay(blocked)
            trace = live[2][key]
            for name, chosen in blocked.items():
                logits = trace.maps[name]
                if (
                    np.abs(logits[(logits < 0) != chosen]).max(initial=0)
                    > TIE * leeway_of(sample) * np.abs(logits).max()
                ):
                    return (
                        0,
                        f"{name} takes other cells than the source's, with no tie to explain it",
                    )
            expected, exact = self.record(trace.result, trace.maps, sample), True
        if step == _QUERIES:
            return _compare_queries(expected, actual, exact, leeway_of(sample))
        return compare_segments(expected, actual, *() if exact else (_MOVED_PIXELS,))


def _with_queries(seen: Observation, attention: Tensors) -> Observation:
    results = {**seen.results["results"], **attention}
    if "choices" not in results:
        return seen
    queries = {name: results[name] for name in ("choices", *_OUTPUTS, *attention)}
    return replace(seen, results={_QUERIES: queries, "results": results})


def _compare_queries(
    expected: Tensors, actual: Tensors, exact: bool, leeway: float
) -> tuple[int, str | None]:
    for name in _OUTPUTS:
        gaps = np.abs(actual[name] - expected[name]).max(1) / np.abs(expected[name]).max()
        gap, limit = (gaps.max(), _TOLERANCE * leeway) if exact else (np.median(gaps), _MOVED)
        if not gap <= limit:
            return (
                0,
                f"{name} is off by {gap:.1e} of its largest absolute value, and "
                f"{limit:.0e} is allowed",
            )
    return len(gaps), None


class StackAdapter(_SegmentsMixin, RowsAdapter):
    """For a model that is a detector with masks, and a map of stuff."""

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
        in_one_order = (error_ratios(*sides) <= 1).all()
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
