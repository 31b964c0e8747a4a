"""Verifying a detector whose network decodes its candidates itself.

Rounding can tip which anchors such a network chooses, so the rows of the two sides do not line up.
The choices must differ by ties alone. A pair of an anchor and a class must be equal on both sides,
unless one side did not choose the anchor, or its region lies where the pooling changes abruptly.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from graphport.plugin import Case, Observation, Request, Tensors, note
from graphport_onnx import Selection
from graphport_vision._description import Array, leeway_of
from graphport_vision._detection.boxes import is_rotated
from graphport_vision._detection.compare import (
    Candidates,
    compare_detections,
    error_ratios,
    score_tolerance,
)
from graphport_vision._detection.description import Detections, DetectorTrace, Proposals, Rows
from graphport_vision._detection.masks import boxes_around
from graphport_vision._detection.task import DetectionAdapter
from graphport_vision._names import (
    CHOSEN,
    DECODED,
    MASKS,
    ROW_BOXES,
    ROW_PREFIX,
    ROW_PROPOSALS,
    ROW_SCORES,
)

_CHOICES, _PAIRS = "proposals", "candidates"

_MAX_PAIRS = 3000
_FEWEST_AT_A_LIMIT = 20
# As a share of the scores' peak. Two scores that are each within tolerance can close this lead.
_TIE = 2e-4
#: In the input's pixels.
_AT_A_STEP = 0.01
# Many proposals are exactly upright, which is no matter of rounding.
_UPRIGHT = 1e-7
# Where rows interact and the source is not at hand, a tipped choice moves all of them a little.
# This share must then lie within this many times the usual limits.
_MIN_NEAR_SHARE, _MOVED = 0.9, 20


class RowsAdapter(DetectionAdapter):
    def __init__(
        self, description: Mapping[str, Any], labels: Sequence[str], request: Request
    ) -> None:
        super().__init__(description, labels, request)
        assert self.model.decoding.rows
        self._rows = rows = self.model.decoding.rows
        every = self.model.decoding.maps
        self._maps = (*rows.steady, *(name for name in every if name not in rows.maps))
        self._tapped = tuple(name for name in every if name not in rows.after_nms[1:])
        # A row has 0 for the classes that it is not of.
        changes = {"score_threshold": 0.0, "score_inclusive": False}
        self._selections["selection"] = self._selections["selection"].model_copy(update=changes)
        masks = self.model.decoding.masks
        self._boxless = masks if masks and masks.gives_boxes else None
        #: The case that the source has run last, with its replays by their choices.
        self._last_trace: tuple[Tensors, DetectorTrace, dict[bytes, Observation]] | None = None

    @property
    def taps(self) -> Sequence[str]:
        return tuple(dict.fromkeys((*super().taps, *self._tapped)))

    def expect(self, reference: Any, case: Case) -> Observation:
        trace = self.trace(reference, case)
        if not case.as_actual:
            self._last_trace = (case.sample, trace, {}) if trace.replay else None
        seen = self._expected(trace, case.sample)
        seen = self._with_candidates(seen, self._shown_rows(trace.maps), case)
        if case.as_actual and (rule := self._rows.proposals):
            return replace(
                seen, results={**seen.results, _CHOICES: _choice_tensors(trace.maps, rule)}
            )
        return seen

    def observe(self, outputs: Tensors, probed: Tensors | None, sample: Tensors) -> Observation:
        seen = super().observe(outputs, probed, sample)
        maps = probed or (outputs if self.model.outputs == "raw" else {})
        rule = self._rows.proposals
        choices = _choice_tensors(maps, rule) if rule and maps else {}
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
            return compare_choices(expected, actual, rule, leeway_of(sample))
        expected = self._replayed(step, expected, actual, sample)
        if rule and step == _PAIRS:
            return compare_pairs(expected, actual, rule, leeway_of(sample))
        if self._rows.finished_at is not None and actual.get("spare_rows_are_blank", True):
            return self._compare_finished(step, expected, actual, sample)
        if self._boxless:  # a single pixel at the threshold can move such a box far
            if not actual.get("boxes_fit", True):
                return 0, "the boxes are not those around the masks"
            expected, actual = map(_without_boxes, (expected, actual))
        return super().compare(step, expected, actual, sample)

    def _compare_finished(
        self, step: str, expected: Tensors, actual: Tensors, sample: Tensors
    ) -> tuple[int, str | None]:
        """The network does not show its candidates, or its limit on the number of detections."""
        changes: dict[str, Any] = {"iou_threshold": self._rows.finished_at}
        if len(expected["scores"]) == len(actual["scores"]) >= _FEWEST_AT_A_LIMIT:
            changes["max_detections"] = len(actual["scores"])
        rule = self._selections[step].model_copy(update=changes)
        return compare_detections(expected, actual, None, rule, sample["scale"], leeway_of(sample))

    def _shown_rows(self, maps: Tensors) -> Tensors:
        return {
            name: maps[ROW_PREFIX + name] for name in self._decoded if ROW_PREFIX + name in maps
        }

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

        decoded = {"boxes": np.zeros((1, 1, 4)), "scores": scores, **self._shown_rows(trace.maps)}
        seen = super()._expected(replace(trace, select=select, decoded=decoded), sample)
        if rows := trace.nudged:
            seen = replace(seen, nudged={"network": rows, "decode": self._shown_rows(rows)})
        chosen = {CHOSEN: trace.maps[CHOSEN]} if self._rows.proposals else {}
        return self._with_choices(seen, trace.maps, chosen, sample)

    def _with_choices(
        self, seen: Observation, maps: Tensors, choices: Tensors, sample: Tensors
    ) -> Observation:
        """Where rows depend on a choice, they are compared as results and not value by value."""
        if ROW_SCORES in self._maps:
            return seen
        tensors = {step: each for step, each in seen.tensors.items() if each and step != "decode"}
        if not choices:
            return Observation(tensors, seen.results)
        pairs = _best_pairs(maps, self._rows, leeway_of(sample))
        results = {step: {**each, **pairs} for step, each in seen.results.items()}
        return Observation(tensors, {_CHOICES: choices, _PAIRS: pairs, **results})

    def _replayed(self, step: str, expected: Tensors, actual: Tensors, sample: Tensors) -> Tensors:
        """The source's side, had it made the model's choices. Another step checks those."""
        if not self._last_trace or self._last_trace[0] is not sample or CHOSEN not in actual:
            return expected
        _, trace, replays = self._last_trace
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
        differing = [~(pair_error_ratios(*each, rule) <= leeway_of(sample)) for each in sides]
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


def _choice_tensors(maps: Tensors, rule: Proposals) -> dict[str, Array]:
    """What ``compare_choices`` reads of the model. Of the source it reads the chosen anchors."""
    return {name: maps[name] for name in (CHOSEN, *rule.scores, *rule.boxes)}


def compare_choices(
    expected: Tensors, actual: Tensors, rule: Proposals, leeway: float
) -> tuple[int, str | None]:
    by_level = [actual[name][0] for name in rule.scores]
    scores = np.concatenate(by_level)
    wanted, given = (side[CHOSEN][side[CHOSEN] >= 0] for side in (expected, actual))
    if len(np.unique(given)) < len(given) or given.max(initial=0) >= len(scores):
        return 0, "the model chooses an anchor twice, or one that is not there"
    if rule.iou_threshold is None:
        tie = _TIE * leeway * np.abs(scores).max()
        if len(wanted) != len(given) or np.abs(scores[wanted] - scores[given]).max() > tie:
            return 0, "the model chooses other anchors than the source, with no tie to explain it"
        return len(given), None

    boxes = np.concatenate([actual[name][0] for name in rule.boxes])
    levels = np.repeat(np.arange(rule.levels), [len(each) for each in by_level])
    limit = rule.limit or len(scores)
    cuts = np.array([np.sort(each)[-limit] if len(each) > limit else -1 for each in by_level])
    either = np.union1d(wanted, given)
    of_level = levels[either, None] == np.arange(rule.levels)
    room = (boxes[either, 2:] - boxes[either, :2]).min(1) - rule.smallest_side

    def admitted(slack: float) -> Array:
        large = (room != 0) & (room > -np.sign(slack) * _AT_A_STEP)
        entering = large & (scores[either] >= cuts[levels[either]] - slack)
        return np.asarray(of_level & entering[:, None])

    def found(anchors: Array) -> Tensors:
        return {"boxes": boxes[anchors], "scores": scores[anchors], "labels": levels[anchors]}

    finished = {"boxes": boxes[either], "scores": np.where(of_level, scores[either, None], -1)}
    selection = Selection(
        score_threshold=-1, iou_threshold=rule.iou_threshold, max_detections=actual[CHOSEN].shape[1]
    )
    candidates = Candidates(boxes[either], finished, admitted)
    count, fault = compare_detections(
        found(wanted), found(given), candidates, selection, np.ones(2), leeway
    )
    return count, fault and f"among the proposals, whose class is their level, {fault}"


def _best_pairs(maps: Tensors, rows: Rows, leeway: float) -> dict[str, Array]:
    """One image's best pairs of an anchor and a class, and the anchors with unsteady pooling."""
    assert rows.proposals
    chosen, scores = maps[CHOSEN][0].astype(np.int64), maps[ROW_SCORES][0]
    places, labels = np.nonzero(scores > 0)
    best = np.argsort(-scores[places, labels], kind="stable")[:_MAX_PAIRS]
    places, labels = places[best], labels[best]
    ranks = maps[ROW_PROPOSALS][0, places] if rows.pairs else places
    return {
        CHOSEN: maps[CHOSEN],
        "pair_anchors": chosen[ranks],
        "pair_ranks": ranks.astype(np.int32),
        "pair_labels": labels.astype(np.int32),
        "pair_scores": scores[places, labels],
        "pair_boxes": maps[ROW_BOXES][0, places],
        "unsteady": chosen[_near_pooling_step(maps, rows.proposals, _AT_A_STEP * leeway)],
    }


def _near_pooling_step(maps: Tensors, rule: Proposals, reach: float) -> Array:
    near = np.zeros(maps[CHOSEN].shape[1], bool)
    for regions in (maps[name][0] for name in rule.regions if name in maps):
        rotated = is_rotated(regions)
        sides = regions[:, 2:4] if rotated else (regions[:, 2:] - regions[:, :2]).clip(0)
        if rotated:
            near |= _near_angle_wrap(regions, reach)
        elif step := rule.side_step:
            near |= (np.abs(sides - (sides / step).round() * step) <= reach).any(1)
        near |= (np.abs(np.sqrt(sides.prod(1))[:, None] - rule.size_steps) <= reach).any(1)
    return near


def _near_angle_wrap(regions: Array, reach: float) -> Array:
    """What is pooled turns where the other side becomes the longer, and where the angle wraps."""
    width, height, lean = regions[:, 2], regions[:, 3], np.abs(np.cos(regions[:, 4]))
    nearly_upright = (lean > _UPRIGHT) & (lean * width <= reach)
    return np.asarray((np.abs(width - height) <= reach) | nearly_upright)


def pair_error_ratios(ours: Tensors, theirs: Tensors, rule: Proposals) -> Array:
    """How far each of our pairs is from its twin, in times the limits. NaN if it has none."""

    def keys(side: Tensors) -> list[tuple[int, ...]]:
        names = ("pair_anchors", "pair_labels", *["pair_ranks"] * rule.interact)
        return list(zip(*(side[name].tolist() for name in names), strict=True))

    place_of = {key: place for place, key in enumerate(keys(theirs))}
    matches = np.array([place_of.get(key, -1) for key in keys(ours)], np.intp)
    gaps, shared = np.full(len(matches), np.nan), matches >= 0
    gaps[shared] = error_ratios(
        *(ours[name][shared] for name in ("pair_boxes", "pair_scores")),
        *(theirs[name][matches[shared]] for name in ("pair_boxes", "pair_scores")),
    )
    return gaps


def compare_pairs(
    expected: Tensors, actual: Tensors, rule: Proposals, leeway: float
) -> tuple[int, str | None]:
    gaps = pair_error_ratios(expected, actual, rule) / leeway
    if rule.interact and not np.array_equal(expected[CHOSEN], actual[CHOSEN]):
        shared = gaps[~np.isnan(gaps)]
        near = int(np.count_nonzero(shared <= _MOVED))
        if near < _MIN_NEAR_SHARE * len(shared):
            return near, f"only {near} of {len(shared)} candidates are near to the source's"
        return near, None
    for ours, theirs, who in ((expected, actual, "source"), (actual, expected, "model")):
        anchors, scores = ours["pair_anchors"], ours["pair_scores"]
        gaps = pair_error_ratios(ours, theirs, rule) / leeway
        lowest = theirs["pair_scores"].min(initial=1) if len(theirs["pair_scores"]) else 0
        cut_off = np.isnan(gaps) & (scores <= lowest + score_tolerance(leeway))
        excused = cut_off | ~np.isin(anchors, theirs[CHOSEN]) | np.isin(anchors, actual["unsteady"])
        for place in np.flatnonzero(~(gaps <= 1) & ~excused)[:1]:
            box = ", ".join(f"{value:.1f}" for value in ours["pair_boxes"][place])
            return 0, (
                f"from a proposal that both models have, the {who} alone makes class "
                f"{ours['pair_labels'][place]} at [{box}] with score {scores[place]:.4f}"
            )
    return int(np.count_nonzero(gaps <= 1)), None
