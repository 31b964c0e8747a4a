"""Verifying a detector whose network decodes its candidates itself."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from graphport.plugin import Case, Observation, Request, Tensors, note
from graphport_onnx import Selection
from graphport_vision._detection import proposals
from graphport_vision._detection.compare import Candidates
from graphport_vision._detection.description import DetectorTrace
from graphport_vision._detection.masks import boxes_around
from graphport_vision._detection.result import Detections
from graphport_vision._detection.task import DetectionAdapter
from graphport_vision._image_model import Array, leeway_of
from graphport_vision._names import CHOSEN, DECODED, MASKS, ROW_BOXES, ROW_SCORES

_CHOICES, _PAIRS = "proposals", "candidates"


class RowsAdapter(DetectionAdapter):
    def __init__(
        self, description: Mapping[str, Any], labels: Sequence[str], request: Request
    ) -> None:
        super().__init__(description, labels, request)
        assert self.model.decoding.rows
        self._rows = rows = self.model.decoding.rows
        self._maps = rows.steady
        self._tapped = tuple(name for name in rows.maps if name not in rows.after_nms[1:])
        # A row has 0 for the classes that it is not of.
        changes = {"score_threshold": 0.0, "score_inclusive": False}
        self._selections["selection"] = self._selections["selection"].model_copy(update=changes)
        masks = self.model.decoding.masks
        self._boxless = masks if masks and masks.gives_boxes else None
        #: The case that the source has run last, with its replays by their choices.
        self._live: tuple[Tensors, DetectorTrace, dict[bytes, Observation]] | None = None

    @property
    def taps(self) -> Sequence[str]:
        return tuple(dict.fromkeys((*super().taps, *self._tapped)))

    def expect(self, reference: Any, case: Case) -> Observation:
        trace = self.trace(reference, case)
        if not case.as_actual:
            self._live = (case.sample, trace, {}) if trace.replay else None
        rows = {"boxes": trace.maps.get(ROW_BOXES), "scores": trace.maps.get(ROW_SCORES)}
        decoded = {name: each for name, each in rows.items() if each is not None}
        seen = self._with_candidates(self._expected(trace, case.sample), decoded, case)
        if case.as_actual and (rule := self._rows.proposals):
            return replace(
                seen, results={**seen.results, _CHOICES: proposals.choices(trace.maps, rule)}
            )
        return seen

    def observe(self, outputs: Tensors, probed: Tensors | None, sample: Tensors) -> Observation:
        seen = super().observe(outputs, probed, sample)
        maps = probed or (outputs if self.model.outputs == "raw" else {})
        rule = self._rows.proposals
        choices = proposals.choices(maps, rule) if rule and maps else {}
        seen = self._with_choices(seen, maps, choices, sample)
        if self._boxless:
            found = self._found(outputs, self.model.selection, sample)
            fitting = np.allclose(boxes_around(found[MASKS], sample, self._boxless), found["boxes"])
            coarse = not self._boxless.full_size
            marked = {**seen.results["results"], "boxes_fit": np.array(fitting or not coarse)}
            seen = replace(seen, results={**seen.results, "results": marked})
        return seen

    def compare(
        self, step: str, expected: Tensors, actual: Tensors, sample: Tensors
    ) -> tuple[int, str | None]:
        rule = self._rows.proposals
        if rule and step == _CHOICES:
            return proposals.compare_choices(expected, actual, rule, leeway_of(sample))
        expected = self._replayed(step, expected, actual, sample)
        if rule and step == _PAIRS:
            return proposals.compare_pairs(expected, actual, rule, leeway_of(sample))
        if self._boxless:  # a single pixel at the threshold can move such a box far
            if not actual.get("boxes_fit", True):
                return 0, "the boxes are not those around the masks"
            expected, actual = map(_without_boxes, (expected, actual))
        return super().compare(step, expected, actual, sample)

    def _expected(self, trace: DetectorTrace, sample: Tensors) -> Observation:
        scores = trace.maps.get(ROW_SCORES, np.zeros((1, 1, 1)))
        lowest = float(scores.max(2).min()) if self._rows.pairs else 0

        def select(rule: Selection) -> Detections:
            found = trace.select(rule)
            if rule == self.model.selection and (found.scores < lowest).any():
                note(
                    f"The network keeps an image's {scores.shape[1]} best candidates, and more "
                    "pass the threshold, so the lowest detections are left out."
                )
            return found.above(lowest)

        decoded = {"boxes": trace.maps.get(ROW_BOXES, np.zeros((1, 1, 4))), "scores": scores}
        seen = super()._expected(replace(trace, select=select, decoded=decoded), sample)
        if rows := trace.nudged:
            again = {"boxes": rows[ROW_BOXES], "scores": rows[ROW_SCORES]}
            seen = replace(seen, nudged={"network": rows, "decode": again})
        chosen = {CHOSEN: trace.maps[CHOSEN]} if self._rows.proposals else {}
        return self._with_choices(seen, trace.maps, chosen, sample)

    def _with_choices(
        self, seen: Observation, maps: Tensors, choices: Tensors, sample: Tensors
    ) -> Observation:
        """Where rows depend on a choice, they are compared as results and not value by value."""
        if ROW_SCORES in self._maps:
            return seen
        tensors = {step: each for step, each in seen.tensors.items() if step != "decode"}
        if not choices:
            return Observation(tensors, seen.results)
        pairs = proposals.pairs(maps, self._rows, leeway_of(sample))
        results = {step: {**each, **pairs} for step, each in seen.results.items()}
        return Observation(tensors, {_CHOICES: choices, _PAIRS: pairs, **results})

    def _replayed(self, step: str, expected: Tensors, actual: Tensors, sample: Tensors) -> Tensors:
        """The source's side, had it made the model's choices. Another step checks those."""
        if not self._live or self._live[0] is not sample or CHOSEN not in actual:
            return expected
        _, trace, replays = self._live
        if np.array_equal(expected[CHOSEN], actual[CHOSEN]):
            return expected
        assert trace.replay
        if (key := actual[CHOSEN].tobytes()) not in replays:
            replays[key] = self._expected(trace.replay(actual[CHOSEN]), sample)
        return replays[key].results[step]

    def _candidates(
        self, step: str, expected: Tensors, actual: Tensors, sample: Tensors
    ) -> Candidates:
        """With the pairs in which the sides differ as marginal ones. Another step checks those."""
        own, rule = super()._candidates(step, expected, actual, sample), self._rows.proposals
        if rule is None or CHOSEN not in actual:
            return own
        sides = ((expected, actual), (actual, expected))
        differing = [~(proposals.pair_gaps(*each, rule) <= leeway_of(sample)) for each in sides]
        boxes, scores, labels = (
            np.concatenate([expected[name][differing[0]], actual[name][differing[1]]])
            for name in ("pair_boxes", "pair_scores", "pair_labels")
        )
        of_class = labels[:, None] == np.arange(self.model.decoding.classes)
        more = self.in_original({"boxes": boxes, "scores": of_class * scores[:, None]}, sample)

        def admitted(slack: float) -> Array:
            return np.concatenate([own.admitted(slack), of_class & (slack > 0)])

        finished = {name: np.concatenate([own.finished[name], more[name]]) for name in more}
        return Candidates(np.concatenate([own.nms_boxes, boxes]), finished, admitted)


def _without_boxes(found: Tensors) -> Tensors:
    names = ("boxes", DECODED + "boxes")
    return {name: np.zeros_like(each) if name in names else each for name, each in found.items()}
