"""What a segmenter has lost, in mIoU.

Without labels, a pixel's class is drawn from the FP32 model's own probabilities. So a border
that moves where two classes were nearly tied costs nearly nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from graphport.plugin import Request, Tensors
from graphport_vision._host_ops import HostOps
from graphport_vision._image_model import Array
from graphport_vision._names import INPUT, LOGITS, MASK
from graphport_vision._preprocess import whole_input
from graphport_vision._samples.listing import labelled_data
from graphport_vision._segmentation import masks
from graphport_vision._segmentation.metrics import confusion_of, label_pairs
from graphport_vision._segmentation.result import Segmentation
from graphport_vision._segmentation.task import SegmentationAdapter

#: The estimate looks at a grid of so many pixels a side.
_GRID = 64


@dataclass(frozen=True)
class _Guess:
    #: The classes that the FP32 model sees in the image, and their chances [classes, pixels].
    labels: Array
    chances: Array


class SegmentationMeter:
    metric = "mIoU"
    estimates = True
    all_or_nothing = False

    def __init__(self, adapter: SegmentationAdapter, request: Request) -> None:
        self._adapter = adapter
        self._model = adapter.model
        self._classes = len(adapter.labels)
        given = labelled_data(request)
        self._label_files = dict(label_pairs(*given)) if given else {}
        self.labelled = bool(given)

    def label(self, item: Any, sample: Tensors) -> Path:
        return self._label_files[item]

    def guess(self, outputs: Tensors, feeds: Tensors, sample: Tensors | None) -> _Guess:
        sample = sample or whole_input(feeds[INPUT])
        size, corners = sample["original_size"].tolist(), self._model.align_corners
        planes = (masks.unpadded(plane, sample) for plane in self._planes(outputs, feeds))
        logits = np.stack([_on_grid(plane) for plane in masks.resize(planes, size, corners)])
        if self._model.cut is not None:
            logits = np.stack([np.full_like(logits[0], self._model.cut), logits[0]])
        labels = np.unique(logits.argmax(0))
        return _Guess(labels, HostOps().softmax(logits[labels].T).T.astype(np.float16))

    def read(self, outputs: Tensors, feeds: Tensors, sample: Tensors | None) -> Segmentation:
        if self._model.outputs == "final":
            outputs = {MASK: masks.decide(self._planes(outputs, feeds), self._model.cut)[0][None]}
        return self._adapter.interpret(outputs, sample or whole_input(feeds[INPUT]))

    def tally(self, truth: Path | _Guess, result: Segmentation) -> Array:
        """For each class: the pixels that are right, that are of it, and that are given it."""
        if isinstance(truth, Path):
            first = int(self._model.reduce_zero_label)
            confusion = confusion_of(truth, result.mask, self._classes, first)
            return np.stack([confusion.diagonal(), confusion.sum(1), confusion.sum(0)])
        given = _on_grid(result.mask)
        counts = np.zeros((3, self._classes))
        chances = truth.chances.astype(np.float64)
        counts[0, truth.labels] = (chances * (given == truth.labels[:, None])).sum(1)
        counts[1, truth.labels] = chances.sum(1)
        counts[2] = np.bincount(given, minlength=self._classes)
        return counts * result.mask.size / given.size

    def scorer(self, tallies: Sequence[Array]) -> Callable[[Array], float]:
        stacked = np.stack(tallies)

        def score(times: Array) -> float:
            right, true, given = np.tensordot(times, stacked, 1)
            # A class that only the estimate's reduced side has would shift the mean by itself.
            scored = true + given > 0 if stacked.dtype.kind == "i" else true > 0
            shares = right[scored] / (true + given - right)[scored]
            return 100 * float(shares.mean()) if shares.size else np.nan

        return score

    def sensor(self, outputs: Tensors, feeds: Tensors) -> Callable[[Tensors], float]:
        def chances(given: Tensors) -> Array:
            logits = np.stack([_on_grid(plane) for plane in given[LOGITS][0]], 1)
            return (
                HostOps().softmax(logits) if self._model.cut is None else HostOps().sigmoid(logits)
            )

        before = chances(outputs)
        return lambda others: float(((chances(others) - before) ** 2).sum())

    def unscored(self, expected: Tensors, actual: Tensors) -> dict[str, tuple[float, float, float]]:
        return {}

    def distance(self, expected: Tensors, actual: Tensors) -> float:
        wanted, given = expected[MASK], actual[MASK]
        return float((wanted != given).mean()) if wanted.shape == given.shape else 1

    def _planes(self, outputs: Tensors, feeds: Tensors) -> Any:
        return masks.resize(outputs[LOGITS][0], feeds[INPUT].shape[2:], self._model.align_corners)


def _on_grid(plane: Array) -> Array:
    rows, columns = (((np.arange(_GRID) + 0.5) * n / _GRID).astype(np.intp) for n in plane.shape)
    return np.ravel(plane[rows[:, None], columns])


meter = SegmentationMeter
