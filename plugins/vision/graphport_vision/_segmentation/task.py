"""Planning, reading, verifying and drawing a segmenter's mask."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from graphport.plugin import Case, NetworkReference, Observation, Tensors
from graphport_vision._adapter import ImageAdapter, Predict
from graphport_vision._bilinear import resize
from graphport_vision._description import Array, leeway_of
from graphport_vision._drawing import Pen, colour_of
from graphport_vision._names import INPUT, LOGITS, MASK, SCORES
from graphport_vision._segmentation import masks, refinement
from graphport_vision._segmentation.description import COARSE, Segmentation, Segmenter
from graphport_vision._segmentation.metrics import label_pairs, score_segmenter

_DRAWN_CLASSES = 10
# As a share of the scores' peak. Two scores that are each within tolerance can close this lead.
_TIE = 2e-4
_Steps = dict[str, dict[str, Array]]


class SegmentationAdapter(ImageAdapter[Segmenter]):
    described = Segmenter

    def interpret(self, outputs: Tensors, sample: Tensors) -> Segmentation:
        if self.model.outputs == "final":
            mask = masks.nearest(outputs[MASK][0], sample, self.model.align_corners)
        else:
            mask, _ = self._decide_at_original(self._planes(outputs, sample), sample)
        return Segmentation(mask, self.labels)

    def source_result(self, reference: Any, image: Array, sample: Tensors) -> Segmentation:
        return Segmentation(reference(image, self.canvas(sample)).mask, self.labels)

    @property
    def taps(self) -> Sequence[str]:
        scores = [SCORES] if self.model.outputs == "final" else []
        return (*super().taps, *scores, *self.model.inner_outputs)

    def expect(self, reference: Any, case: Case) -> Observation:
        if isinstance(reference, NetworkReference):
            tensor = self.network_input(case.sample)
            outputs = reference.run({INPUT: tensor})
            network, results = self._steps(self._scores(outputs, case.sample), outputs, case.sample)
        else:
            trace = reference(case.item, self.canvas(case.sample))
            tensor = trace.input
            network, results = self._steps(trace.scores[0], trace.inner, case.sample)
            results["results"][MASK] = trace.mask
        return Observation({"preprocess": {INPUT: tensor}, **network}, results)

    def observe(self, outputs: Tensors, probed: Tensors | None, sample: Tensors) -> Observation:
        tensors = self.observe_input(probed, sample)
        final = self.model.outputs == "final"
        results: _Steps = {"mask": {}, "results": {}}
        # Choices and scores must come from one run, since another build may break ties otherwise.
        if scored := probed if final or (probed and self.model.refinements) else outputs:
            network, results = self._steps(self._scores(scored, sample), scored, sample)
            tensors |= network
        if final:
            results["mask"][MASK] = outputs[MASK][0]
        if final or self.model.refinements:
            results["results"][MASK] = self.interpret(outputs, sample).mask
        return Observation(tensors, results)

    def compare(
        self, step: str, expected: Tensors, actual: Tensors, sample: Tensors
    ) -> tuple[int, str | None]:
        """Every pixel must agree, unless it is tied. Without scores, none is known to be."""
        if step == "refinement":
            return refinement.compare(self.model, expected, actual, leeway_of(sample))
        wanted, given = expected[MASK], actual[MASK]
        if wanted.shape != given.shape:
            return 0, f"the mask has shape {list(given.shape)}, not {list(wanted.shape)}"
        resized_labels = step == "results" and self.model.outputs == "final"
        held = expected.get("inside" if resized_labels else "clear", np.ones(wanted.shape, bool))
        wrong = np.argwhere(held & (wanted != given))
        if len(wrong):
            y, x = wrong[0]
            return 0, (
                f"{len(wrong)} of {wanted.size} pixels differ with no tie to explain it; "
                f"x={x}, y={y} has class {given[y, x]}, and {wanted[y, x]} in the source"
            )
        return int(held.sum()), None

    def recorded_result(self, record: Tensors) -> Segmentation:
        return Segmentation(record[MASK], self.labels)

    def draw(self, picture: Image.Image, result: Segmentation) -> None:
        areas = result.areas()
        colours = np.array([colour_of(label) for label in range(max(areas) + 1)], np.uint8)
        picture.paste(Image.blend(picture, Image.fromarray(colours[result.mask]), 0.5))
        pen = Pen(picture)
        for row, (label, line) in enumerate(
            zip(areas, result.lines()[:_DRAWN_CLASSES], strict=False)
        ):
            pen.caption(0, row * pen.line_height, line, colour_of(label))

    def annotated(self, folder: Path, annotations: Path) -> Sequence[Path]:
        return list(label_pairs(folder, annotations))

    def score(self, predict: Predict, images: Path, annotations: Path) -> Mapping[str, float | int]:
        first_label = int(self.model.reduce_zero_label)
        return score_segmenter(predict, len(self.labels), first_label, images, annotations)

    def _planes(self, outputs: Tensors, sample: Tensors) -> Iterator[Array]:
        """Each class's scores at the input's size."""
        logits = outputs[SCORES if SCORES in outputs else LOGITS][0]
        return resize(logits, sample["pixels"].shape[:2], self.model.align_corners)

    def _scores(self, outputs: Tensors, sample: Tensors) -> Array:
        """[C, H, W] of the input."""
        logits, size = (
            outputs[SCORES if SCORES in outputs else LOGITS][0],
            sample["pixels"].shape[:2],
        )
        if logits.shape[1:] == size:
            return np.asarray(logits)
        return np.fromiter(self._planes(outputs, sample), (np.float32, size), len(logits))

    def _decide_at_original(self, planes: Iterable[Array], sample: Tensors) -> tuple[Array, Array]:
        size = sample["original_size"].tolist()
        inner = (masks.unpadded(plane, sample) for plane in planes)
        return masks.decide(resize(inner, size, self.model.align_corners), self.model.cut)

    def _steps(self, scores: Array, inner: Tensors, sample: Tensors) -> tuple[_Steps, _Steps]:
        """An observation's tensors and results, from the network on."""
        model, tie = self.model, _TIE * leeway_of(sample) * max(scores.max(), -scores.min())
        if not model.refinements:
            return {"network": {SCORES: scores}}, self._masks(scores, sample, tie)
        if COARSE not in inner:
            return {}, {"results": self._masks(scores, sample, tie)["results"]}
        choices = refinement.record(model, inner, scores, tie)
        results = self._masks(scores, sample, tie, refinement.possible_reach(model, choices))
        return {"network": {COARSE: inner[COARSE]}}, {"refinement": choices, **results}

    def _masks(
        self, scores: Array, sample: Tensors, tie: float, reach: Array | None = None
    ) -> _Steps:
        """At the input's size and at the original's, with the pixels that no tie can change."""
        corners = self.model.align_corners
        labels, lead = masks.decide(scores, self.model.cut)
        mask, original_lead = self._decide_at_original(scores, sample)
        clear, clear_in_original = lead > tie, original_lead > tie
        if reach is not None:
            clear &= ~reach
            clear_in_original &= masks.within_regions(np.where(reach, -1, 0), sample, corners)
        inside = masks.within_regions(np.where(clear, labels, -1), sample, corners)
        return {
            "mask": {MASK: labels, "clear": clear},
            "results": {MASK: mask, "clear": clear_in_original, "inside": inside},
        }
