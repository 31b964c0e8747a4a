"""Planning, reading, verifying and drawing a classifier's scores."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from graphport.plugin import Case, NetworkReference, Observation, Tensors
from graphport_vision._adapter import ImageAdapter, Predict
from graphport_vision._classification.description import Classes, Classifier, ClassifierTrace
from graphport_vision._classification.metrics import labelled_images, score_classifier
from graphport_vision._description import Array, leeway_of
from graphport_vision._drawing import Pen, colour_of
from graphport_vision._host_ops import HostOps
from graphport_vision._names import INPUT, LOGITS, SCORES

_DRAWN_CLASSES = 10
_SCORE_SHARE, _SCORE_FLOOR = 1e-3, 1e-6


class ClassificationAdapter(ImageAdapter[Classifier]):
    described = Classifier

    def interpret(self, outputs: Tensors, sample: Tensors) -> Classes:
        return self.recorded_result({"scores": self._scores(outputs)[0]})

    def source_result(self, reference: Any, image: Array, sample: Tensors) -> Classes:
        return self.interpret({SCORES: reference(image, self.canvas(sample)).scores}, sample)

    @property
    def taps(self) -> Sequence[str]:
        return (*super().taps, LOGITS)

    def expect(self, reference: Any, case: Case) -> Observation:
        if isinstance(reference, NetworkReference):
            tensor = self.network_input(case.sample)
            logits = reference.run({INPUT: tensor})[LOGITS]
            trace = ClassifierTrace(tensor, logits, self.activate(logits))
        else:
            trace = reference(case.item, self.canvas(case.sample))
        return Observation(
            {"preprocess": {INPUT: trace.input}, "network": {LOGITS: trace.logits}},
            {"results": {"scores": trace.scores[0]}},
        )

    def observe(self, outputs: Tensors, probed: Tensors | None, sample: Tensors) -> Observation:
        tensors = self.observe_input(probed, sample)
        if probed:
            tensors["network"] = {LOGITS: probed[LOGITS]}
        return Observation(tensors, {"results": {"scores": self._scores(outputs)[0]}})

    def compare(
        self, step: str, expected: Tensors, actual: Tensors, sample: Tensors
    ) -> tuple[int, str | None]:
        """Every score must agree, so the best classes can only trade places in a tie."""
        wanted, given = expected["scores"], actual["scores"]
        if wanted.shape != given.shape:
            return 0, f"there are {given.size} scores, not {wanted.size}"
        wrong = ~(
            np.abs(given - wanted) <= _SCORE_SHARE * leeway_of(sample) * wanted + _SCORE_FLOOR
        )
        if wrong.any():
            label = int(np.where(wrong, np.maximum(wanted, given), -1).argmax())
            return (
                0,
                f"class {label} scores {given[label]:.6f}, and {wanted[label]:.6f} in the source",
            )
        return wanted.size, None

    def recorded_result(self, record: Tensors) -> Classes:
        order = np.argsort(-record["scores"], kind="stable")
        return Classes(order.astype(np.int32), record["scores"][order], self.labels)

    def draw(self, picture: Image.Image, result: Classes) -> None:
        pen = Pen(picture)
        for row, line in enumerate(result.lines()[: min(len(result), _DRAWN_CLASSES)]):
            pen.caption(0, row * pen.line_height, line, colour_of(int(result.labels[row])))

    def annotated(self, folder: Path, annotations: Path) -> Sequence[Path]:
        return list(labelled_images(self.labels, folder, annotations))

    def score(self, predict: Predict, images: Path, annotations: Path) -> Mapping[str, float | int]:
        return score_classifier(predict, self.labels, images, annotations)

    def _scores(self, outputs: Tensors) -> Array:
        return self.activate(outputs[LOGITS]) if self.model.outputs == "raw" else outputs["scores"]

    def activate(self, logits: Array) -> Array:
        activation = self.model.activation
        return logits if activation == "none" else getattr(HostOps(), activation)(logits)
