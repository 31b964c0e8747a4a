"""Mean IoU, for ``eval`` and for the accuracy budget."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from graphport.plugin import Request, RequestError, Tensors, brief
from graphport_vision._adapter import Predict
from graphport_vision._bilinear import resize
from graphport_vision._description import Array
from graphport_vision._files import paired_images
from graphport_vision._host_ops import HostOps
from graphport_vision._images import open_picture
from graphport_vision._metrics import ClassScorers, ImageMeter, on_grid
from graphport_vision._names import INPUT, LOGITS, MASK
from graphport_vision._preprocess import whole_input
from graphport_vision._segmentation import masks
from graphport_vision._segmentation.description import Segmentation

if TYPE_CHECKING:
    from graphport_vision._segmentation.task import SegmentationAdapter

_IGNORED = 255
_FORMAT = (
    "Give a folder with a PNG for each image, of the same name and size, "
    f"whose one channel holds class numbers, or {_IGNORED} for pixels to leave out."
)

#: The estimate looks at a grid of so many pixels a side.
_GRID = 64


def score_segmenter(
    predict: Predict,
    classes: int,
    first_label: int,
    folder: Path,
    annotations: Path,
) -> dict[str, float | int]:
    """In points, from 0 to 100. Means are over the classes that occur."""
    pairs, count = label_pairs(folder, annotations), 0
    confusion = np.zeros((classes, classes), np.int64)
    for image, pixels in predict.each_image(list(pairs)):
        count += 1
        confusion += confusion_of(pairs[image], predict(pixels).mask, classes, first_label)
    if not confusion.any():
        raise RequestError(f"No pixel in {annotations} has a class.", _FORMAT)
    right, true = confusion.diagonal(), confusion.sum(1)
    union = true + confusion.sum(0) - right
    return {
        "mIoU": 100 * float(np.mean(right[union > 0] / union[union > 0])),
        "mAcc": 100 * float(np.mean(right[true > 0] / true[true > 0])),
        "aAcc": 100 * float(right.sum() / true.sum()),
        "images": count,
    }


def confusion_of(path: Path, mask: Array, classes: int, first_label: int) -> Array:
    """The pixels of one image, by their class in the label file and in the mask."""
    truth = _read_labels(path)
    if truth.shape != mask.shape:
        sizes = ["x".join(map(str, array.shape)) for array in (truth, mask)]
        raise RequestError(f"{path} is {sizes[0]}, but its image is {sizes[1]}.", _FORMAT)
    counted = (truth != _IGNORED) & (truth >= first_label)
    labels = truth[counted] - first_label
    if labels.max(initial=0) >= classes:
        raise RequestError(
            f"{path} holds the label {labels.max() + first_label}, but the model's classes "
            f"are {first_label} to {first_label + classes - 1}.",
            _FORMAT,
        )
    cells = np.bincount(labels * classes + mask[counted], minlength=classes * classes)
    return cells.reshape(classes, classes)


def label_pairs(folder: Path, annotations: Path) -> dict[Path, Path]:
    pairs = paired_images(folder, annotations, "label image", _FORMAT, suffix=".png")
    ((label, count),) = Counter(pairs.values()).most_common(1)
    if count > 1:
        raise RequestError(
            f"It is not clear which image {label} belongs to.",
            "Give each image a name of its own, or both folders the same subfolders.",
        )
    return pairs


def _read_labels(path: Path) -> Array:
    try:
        labels = np.asarray(open_picture(path)[0]).astype(np.int64)  # a palette's indices
    except (OSError, SyntaxError, ValueError) as error:
        raise RequestError(f"Cannot read {path}. {brief(error)}", _FORMAT) from error
    if labels.ndim != 2:
        raise RequestError(f"{path} holds colours, not class numbers.", _FORMAT)
    return labels


@dataclass(frozen=True)
class _PseudoLabels:
    #: The classes that the FP32 model sees in the image, and their chances [classes, pixels].
    labels: Array
    probabilities: Array


class SegmentationMeter(ImageMeter["SegmentationAdapter"]):
    """Measures what a segmenter has lost, in mIoU.

    Without labels, a pixel's class is drawn from the FP32 model's own probabilities. So a border
    that moves where two classes were nearly tied costs nearly nothing.
    """

    metric = "mIoU"

    def __init__(self, adapter: SegmentationAdapter, request: Request) -> None:
        super().__init__(adapter, request)
        self._model, self._classes = adapter.model, len(adapter.labels)

    def read_labels(self, folder: Path, annotations: Path) -> Any:
        return label_pairs(folder, annotations)

    def guess(self, outputs: Tensors, feeds: Tensors, sample: Tensors | None) -> _PseudoLabels:
        sample = sample or whole_input(feeds[INPUT])
        size, corners = sample["original_size"].tolist(), self._model.align_corners
        planes = (masks.unpadded(plane, sample) for plane in self._planes(outputs, feeds))
        logits = np.stack([_on_grid(plane) for plane in resize(planes, size, corners)])
        if self._model.cut is not None:
            logits = np.stack([np.full_like(logits[0], self._model.cut), logits[0]])
        labels = np.unique(logits.argmax(0))
        return _PseudoLabels(labels, HostOps().softmax(logits[labels].T).T.astype(np.float16))

    def read(self, outputs: Tensors, feeds: Tensors, sample: Tensors | None) -> Any:
        if self._model.outputs == "final":
            outputs = {MASK: masks.decide(self._planes(outputs, feeds), self._model.cut)[0][None]}
        return super().read(outputs, feeds, sample)

    def tally(self, truth: Path | _PseudoLabels, result: Segmentation) -> Array:
        """For each class: the pixels that are right, that are of it, and that are given it."""
        if isinstance(truth, Path):
            first = int(self._model.reduce_zero_label)
            confusion = confusion_of(truth, result.mask, self._classes, first)
            return np.stack([confusion.diagonal(), confusion.sum(1), confusion.sum(0)])
        given = _on_grid(result.mask)
        counts = np.zeros((3, self._classes))
        probabilities = truth.probabilities.astype(np.float64)
        counts[0, truth.labels] = (probabilities * (given == truth.labels[:, None])).sum(1)
        counts[1, truth.labels] = probabilities.sum(1)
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

    def class_scorers(self, truths: Sequence[Any], tallies: Sequence[Array]) -> ClassScorers:
        telling = (np.stack(tallies)[:, 1] > 0).sum(0)
        return {
            label: (self.scorer([each[:, [label]] for each in tallies]), int(telling[label]))
            for label in np.flatnonzero(telling).tolist()
        }

    def sensor(self, outputs: Tensors, feeds: Tensors) -> Callable[[Tensors], float]:
        def probabilities(given: Tensors) -> Array:
            logits = np.stack([_on_grid(plane) for plane in given[LOGITS][0]], 1)
            return (
                HostOps().softmax(logits) if self._model.cut is None else HostOps().sigmoid(logits)
            )

        before = probabilities(outputs)
        return lambda others: float(((probabilities(others) - before) ** 2).sum())

    def distance(self, expected: Tensors, actual: Tensors) -> float:
        wanted, given = expected[MASK], actual[MASK]
        return float((wanted != given).mean()) if wanted.shape == given.shape else 1

    def _planes(self, outputs: Tensors, feeds: Tensors) -> Any:
        return resize(outputs[LOGITS][0], feeds[INPUT].shape[2:], self._model.align_corners)


def _on_grid(plane: Array) -> Array:
    return on_grid(plane, _GRID).ravel()
