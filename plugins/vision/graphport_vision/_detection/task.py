"""Reading, verifying and drawing detections."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image

from graphport.plugin import Case, NetworkReference, Observation, Plan, Request, Tensors, note
from graphport_onnx import Selection
from graphport_vision._adapter import ImageAdapter, Predict
from graphport_vision._description import Array, leeway_of
from graphport_vision._detection import masks
from graphport_vision._detection.compare import Candidates, compare_detections
from graphport_vision._detection.decode import decode, decoded_shapes
from graphport_vision._detection.description import Detections, Detector, DetectorTrace, Masks
from graphport_vision._detection.label_files import has_a_file_each, label_files
from graphport_vision._detection.metrics import score_detector
from graphport_vision._detection.nms import admitted, cut_score, detections, strict_threshold, voted
from graphport_vision._drawing import Pen, colour_of
from graphport_vision._files import shipped_photos
from graphport_vision._host_ops import HostOps
from graphport_vision._images import read_image
from graphport_vision._names import (
    CLASS_LIMIT,
    DECODED,
    INPUT,
    MASK_COEFFICIENTS,
    MASKS,
    PROTOTYPES,
    SCORE_THRESHOLD,
)
from graphport_vision._plan import small_size
from graphport_vision._preprocess import to_original

_PROBED_DETECTIONS = 50
_EVERY_DETECTION = 2**31 - 1

_HEIGHT, _WIDTH = 480, 640
#: From the back to the front: a photo, its part (x1, y1, x2, y2) as shares of its sides, the top
#: and the height of the row, and how far a copy lies from the one before as a share of its width.
_ROWS = (
    ("astronaut", (0.3, 0.05, 0.6, 0.45), 0, 56, 0.8),
    ("astronaut", (0.3, 0.05, 0.6, 0.45), 44, 96, 0.7),
    ("astronaut", (0.05, 0.0, 0.75, 1.0), 125, 260, 0.6),
    ("coffee", (0.15, 0.0, 0.85, 1.0), 370, 110, 0.75),
)


class DetectionAdapter(ImageAdapter[Detector]):
    described: type[Detector] = Detector

    def __init__(
        self, description: Mapping[str, Any], labels: Sequence[str], request: Request
    ) -> None:
        super().__init__(description, labels, request)
        selection = self.model.selection
        # With no threshold any model finds something, so the "selection" check can always fail.
        limit = min(_PROBED_DETECTIONS, selection.max_detections)
        lowered = selection.model_copy(update={"score_threshold": -1.0, "max_detections": limit})
        self._selections = {"selection": lowered, "results": selection}
        decoding = self.model.decoding
        # A graph that selects first has no other whole maps. Its decoded tensors stand for them.
        scores = tuple(level.scores for level in decoding.levels)
        whole = (*scores, *[PROTOTYPES] * (PROTOTYPES in decoding.maps))
        self._maps = whole if selection.first or decoding.abrupt else decoding.maps
        self._decoded = tuple(decoded_shapes(self.model.decoding))
        kept = (name for name in self._decoded if name not in ("factors", MASK_COEFFICIENTS))
        made = (decoding.rows and decoding.rows.kept) or (MASKS,) * bool(decoding.masks)
        self._per_detection = (*kept, *made)

    def interpret(self, outputs: Tensors, sample: Tensors) -> Any:
        return self._detections(self._found(outputs, self.model.selection, sample), sample)

    def source_result(self, reference: Any, image: Array, sample: Tensors) -> Any:
        trace = self.trace(reference, Case("", image, sample, keep=False))
        return replace(_selected(trace, self.model.selection), class_names=self.labels)

    @property
    def taps(self) -> Sequence[str]:
        inner = [DECODED + name for name in self._decoded if self.model.outputs == "final"]
        return (*super().taps, *self._maps, *inner)

    @property
    def probe_constants(self) -> Tensors:
        if self.model.outputs != "final":
            return {}
        lowered = self._selections["selection"]
        limit = np.array([lowered.max_detections], np.int64)
        return {SCORE_THRESHOLD: strict_threshold(lowered), CLASS_LIMIT: limit}

    @property
    def optional_steps(self) -> Sequence[str]:
        """Where the host selects, the threshold is not in the graph."""
        return () if self.model.outputs == "final" else ("results",)

    def better_inputs(self) -> str:
        return "Give --images with typical images that show its objects, or a lower threshold."

    def cases(self, plan: Plan, request: Request) -> Sequence[Callable[[], Case]]:
        return [*super().cases(plan, request), self._maker("crowd", crowd, small_size(self.model))]

    def trace(self, reference: Any, case: Case) -> DetectorTrace:
        if isinstance(reference, NetworkReference):
            return self._trace_network(reference, case.sample)
        trace: DetectorTrace = reference(case.item, self.canvas(case.sample))
        return trace

    def expect(self, reference: Any, case: Case) -> Observation:
        trace = self.trace(reference, case)
        seen = self._expected(trace, case.sample)
        return self._without_abrupt(self._with_candidates(seen, seen.tensors["decode"], case))

    def _with_candidates(self, seen: Observation, decoded: Tensors, case: Case) -> Observation:
        """The actual side of a comparison shows its candidates, which explain the ties."""
        if not (case.as_actual and set(self._decoded) <= set(decoded)):
            return seen
        candidates = {DECODED + name: array for name, array in decoded.items()}
        return replace(seen, results={s: {**r, **candidates} for s, r in seen.results.items()})

    def _expected(self, trace: DetectorTrace, sample: Tensors) -> Observation:
        decoded = trace.decoded or self._decode_maps(trace.maps, sample)
        size = self.canvas(sample).size
        results = {
            step: _arrays(_selected(trace, rule), sample)
            | dict(cut_score(decoded, self.model.decoding, rule, size))
            for step, rule in self._selections.items()
        }
        self._report_cap(results["results"])
        maps = {name: trace.maps[name] for name in self._maps}
        tensors = {"preprocess": {INPUT: trace.input}, "network": maps, "decode": decoded}
        return Observation(tensors, results)

    def _without_abrupt(self, seen: Observation) -> Observation:
        """Without the tensors that a tie can change by much."""
        if not self.model.decoding.abrupt:
            return seen
        return replace(seen, tensors={k: v for k, v in seen.tensors.items() if k != "decode"})

    def _report_cap(self, found: Tensors) -> None:
        if "cut" in found and (found["scores"] < found["cut"]).any():
            note(
                f"An image has more than {self.model.selection.max_candidates} candidates over the "
                "score threshold, so its lowest detections are lost. Raise --max-candidates or "
                "--score-threshold, or use --outputs decoded."
            )

    def observe(self, outputs: Tensors, probed: Tensors | None, sample: Tensors) -> Observation:
        final = self.model.outputs == "final"
        tensors = self.observe_input(probed, sample)
        # The probe's first: a contract's outputs may give the maps back only roughly.
        if holder := probed or (outputs if self.model.outputs == "raw" else None):
            tensors["network"] = {name: holder[name] for name in self._maps}
        if not final:
            tensors["decode"] = self._decode(outputs, sample)
        elif probed:
            tensors["decode"] = {name: probed[DECODED + name] for name in self._decoded}
        candidates = {DECODED + name: array for name, array in tensors.get("decode", {}).items()}
        results = {}
        for step, given in (("selection", probed if final else outputs), ("results", outputs)):
            if given:
                found = self._found(given, self._selections[step], sample)
                found = _arrays(self._detections(found, sample), sample)
                blank = np.array(not final or self._spare_rows_are_blank(given))
                results[step] = {**found, **candidates, "spare_rows_are_blank": blank}
        return self._without_abrupt(Observation(tensors, results))

    def compare(
        self, step: str, expected: Tensors, actual: Tensors, sample: Tensors
    ) -> tuple[int, str | None]:
        if not actual.get("spare_rows_are_blank", True):
            return 0, "the rows past num_dets are not 0 with label -1"
        candidates = None
        if DECODED + "boxes" in actual:
            candidates = self._candidates(step, expected, actual, sample)
        # Format 1 has a DETR's leeway in its results.
        rule, leeway = self._selections[step], max(leeway_of(sample), leeway_of(expected))
        count, fault = compare_detections(
            expected, actual, candidates, rule, sample["scale"], leeway
        )
        if self.model.decoding.masks and not fault:
            fault = masks.compare_masks(expected, actual, sample)
        return count, fault

    def recorded_result(self, record: Tensors) -> Any:
        """A record has the masks of the best few alone."""
        names = ("boxes", "scores", "labels", "keypoints", "keypoint_scores")
        fields: dict[str, Any] = {name: record[name] for name in names if name in record}
        if MASKS in record and len(best := record[MASKS]):
            empty = [partial(np.zeros_like, best[0])] * (len(record["scores"]) - len(best))
            fields[MASKS] = Masks([*(each.copy for each in best), *empty])
        return Detections(**fields, class_names=self.labels)

    def draw(self, picture: Image.Image, result: Any) -> None:
        for mask, label in zip(result.masks or (), result.labels.tolist(), strict=False):
            masks.tint(picture, mask, colour_of(label))
        pen = Pen(picture)
        names = result.names
        for index in reversed(range(len(result))):  # the best ones on top
            colour = colour_of(int(result.labels[index]))
            (x1, y1), (x2, y2) = np.sort(result.boxes[index].reshape(2, 2), axis=0).tolist()
            pen.draw.rectangle((x1, y1, x2, y2), outline=colour, width=pen.width)
            radius = pen.width * min(1.5, (x2 - x1) / 60)
            for x, y in [] if result.keypoints is None else result.keypoints[index].tolist():
                pen.draw.ellipse((x - radius, y - radius, x + radius, y + radius), fill="red")
            name = f"{names[index]} " if len(self.labels) > 1 else ""
            pen.caption(x1, y1 - pen.line_height, f"{name}{result.scores[index]:.2f}", colour)

    def annotated(self, folder: Path, annotations: Path) -> Sequence[Path]:
        if has_a_file_each(annotations):
            return list(label_files(folder, annotations))
        return super().annotated(folder, annotations)

    def score(self, predict: Predict, images: Path, annotations: Path) -> Mapping[str, float | int]:
        return score_detector(predict, self.model, self.labels, images, annotations)

    def _candidates(
        self, step: str, expected: Tensors, actual: Tensors, sample: Tensors
    ) -> Candidates:
        decoded = {name: actual[DECODED + name] for name in self._decoded}
        rule, size = self._selections[step], self.canvas(sample).size
        entering = partial(admitted, decoded, self.model.decoding, rule, size)
        voters = decoded["scores"][0] * entering() if rule.voting else None

        def moved(rows: Array, label: int) -> Array:
            assert rule.voting
            assert voters is not None
            boxes = voted(rows, np.full(len(rows), label), decoded["boxes"][0], voters, rule.voting)
            return self.in_original({"boxes": boxes}, sample)["boxes"]

        return Candidates(
            nms_boxes=decoded["boxes"][0],
            finished=self.in_original({name: array[0] for name, array in decoded.items()}, sample),
            admitted=entering,
            voted=moved if rule.voting else None,
        )

    def _decode_maps(self, maps: Tensors, sample: Tensors) -> Tensors:
        corner = np.array(self.canvas(sample).size[::-1] * 2, np.float32)
        return decode(HostOps(), maps, self.model.decoding, corner)

    def _decode(self, outputs: Tensors, sample: Tensors) -> Tensors:
        if self.model.outputs == "raw":
            return self._decode_maps(outputs, sample)
        return {name: outputs[name] for name in self._decoded}

    def _select(
        self, decoded: Tensors, maps: Tensors, selection: Selection, sample: Tensors
    ) -> Tensors:
        return detections(decoded, maps, self.model.decoding, selection, self.canvas(sample).size)

    def _found(self, outputs: Tensors, selection: Selection, sample: Tensors) -> Tensors:
        """The detections in input pixels: the graph's own, or finished on the host."""
        if self.model.outputs != "final":
            return self._select(self._decode(outputs, sample), outputs, selection, sample)
        count = min(int(outputs["num_dets"][0, 0]), selection.max_detections)
        return {name: outputs[name][0, :count].copy() for name in (*self._per_detection, "labels")}

    def in_original(self, found: Tensors, sample: Tensors) -> dict[str, Array]:
        corners = to_original(found["boxes"].reshape(-1, 2, 2), sample)
        rule, far = self.model.selection, sample["original_size"][::-1].astype(np.float32)
        moved = {"boxes": (corners.clip(0, far) if rule.clip_to_image else corners).reshape(-1, 4)}
        if "keypoints" in found:
            points = to_original(found["keypoints"], sample)
            moved["keypoints"] = points.clip(0, far) if rule.clip_keypoints else points
        return {**found, **moved}

    def _detections(self, found: Tensors, sample: Tensors) -> Detections:
        fields: dict[str, Any] = self.in_original(found, sample)
        if rule := self.model.decoding.masks:
            fields[MASKS] = masks.full_masks(found[MASKS], found["boxes"], sample, rule)
        return Detections(**fields, class_names=self.labels)

    def _spare_rows_are_blank(self, outputs: Tensors) -> bool:
        count = int(outputs["num_dets"][0, 0])
        filled = any(outputs[name][0, count:].any() for name in self._per_detection)
        return not filled and bool(np.all(outputs["labels"][0, count:] == -1))

    def _trace_network(self, network: NetworkReference, sample: Tensors) -> DetectorTrace:
        feeds = self.network_feed(sample)
        maps = network.run(feeds)
        decoded = self._decode_maps(maps, sample)

        def finish(rule: Selection) -> Detections:
            return self._detections(self._select(decoded, maps, rule, sample), sample)

        return DetectorTrace(feeds[INPUT], maps, finish, decoded)


def _selected(trace: DetectorTrace, rule: Selection) -> Detections:
    """The source's detections, within a limit for each class that it may not know."""
    if not rule.max_per_class:
        return trace.select(rule)
    found = trace.select(rule.model_copy(update={"max_detections": _EVERY_DETECTION}))
    keep = np.zeros(len(found), bool)
    for label in np.unique(found.labels):
        keep[np.flatnonzero(found.labels == label)[: rule.max_per_class]] = True
    return found._where(keep & (keep.cumsum() <= rule.max_detections))


def _arrays(found: Detections, sample: Tensors) -> dict[str, Array]:
    arrays = {"boxes": found.boxes, "scores": found.scores, "labels": found.labels}
    if found.keypoints is not None:
        arrays["keypoints"] = found.keypoints
    if found.keypoint_scores is not None:
        arrays["keypoint_scores"] = found.keypoint_scores
    if found.masks is not None:
        arrays[MASKS] = masks.best_masks(found.masks, sample)
    return arrays


def crowd() -> Array:
    """A picture of many overlapping objects, since the shipped photos give NMS little to do."""
    photos = {photo.stem: read_image(photo) for photo in shipped_photos()}
    picture = np.zeros((_HEIGHT, _WIDTH, 3), np.uint8)
    for name, part, top, height, step in _ROWS:
        x1, y1, x2, y2 = (np.array(part) * (photos[name].shape[1::-1] * 2)).astype(int)
        left = number = 0
        while left < _WIDTH:
            # Equal copies would have equal scores, and ties hide faults.
            rows = height - 3 * (number % 5)
            size = rows * (x2 - x1) // (y2 - y1), rows
            copy = cv2.resize(photos[name][y1:y2, x1:x2], size, interpolation=cv2.INTER_AREA)
            place = picture[top : top + rows, left : left + size[0]]
            place[:] = copy[:, :: -1 if number % 2 else 1][: place.shape[0], : place.shape[1]]
            left, number = left + int(step * size[0]), number + 1
    return picture
