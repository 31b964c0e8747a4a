"""Top-1 and top-5 accuracy, for ``eval`` and for the accuracy budget."""

from __future__ import annotations

import csv
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from graphport.plugin import Request, RequestError, Tensors, read_text
from graphport_vision._adapter import Predict
from graphport_vision._annotations import label_named
from graphport_vision._classification.description import Classes
from graphport_vision._description import Array
from graphport_vision._files import find_images, locate
from graphport_vision._metrics import ClassScorers, ImageMeter
from graphport_vision._names import LOGITS

if TYPE_CHECKING:
    from graphport_vision._classification.task import ClassificationAdapter

_FILE_COLUMNS = ("file", "file_name", "filename", "image", "path")
_CLASS_COLUMNS = ("index", "label", "class", "name")
_FORMAT = (
    "Give a line for each image: its file, then its class as a number from 0 or a name. "
    f"If there are more columns, add a header that names one {' or '.join(_FILE_COLUMNS[:2])} "
    f"and one {' or '.join(_CLASS_COLUMNS)}."
)

_TOP_K, _EPSILON = 5, 1e-30


def score_classifier(
    predict: Predict, labels: Sequence[str], folder: Path, annotations: Path
) -> dict[str, float | int]:
    """Accuracy in points, from 0 to 100."""
    wanted = labelled_images(labels, folder, annotations)
    ranks = [
        predict(x).labels.tolist().index(wanted[path])
        for path, x in predict.each_image(list(wanted))
    ]
    accuracy = {f"top{k}": 100 * sum(rank < k for rank in ranks) / len(ranks) for k in (1, 5)}
    return {**accuracy, "images": len(ranks)}


def labelled_images(labels: Sequence[str], folder: Path, annotations: Path) -> dict[Path, int]:
    table = (_read_folders if annotations.is_dir() else read_table)(annotations, labels)
    return {path: table[name] for name, path in locate(list(table), folder, annotations).items()}


def _read_folders(root: Path, labels: Sequence[str]) -> dict[str, int]:
    """Each image lies in or below a folder that is named after its class."""
    names = find_images([root]).values()
    fix = "Put each image into a folder that is named as its class is in the bundle's labels.txt."
    if loose := [name for name in names if len(name.parts) == 1]:
        raise RequestError(f"{root / loose[0]} is in no class's folder.", fix)
    folders = sorted({name.parts[0] for name in names})
    classes = {name: label_named(name, labels, str(root), folders) for name in folders}
    known = {n: _label(n, labels, str(root), fix) if c is None else c for n, c in classes.items()}
    return {name.as_posix(): known[name.parts[0]] for name in names}


def read_table(path: Path, labels: Sequence[str]) -> dict[str, int]:
    rows = _rows(path)
    file_column, class_column, width = 0, 1, 2
    for position, (_, cells) in enumerate(rows):
        heads = [cell.casefold().replace(" ", "_") for cell in cells]
        files, classes = (
            [heads.index(n) for n in names if n in heads]
            for names in (_FILE_COLUMNS, _CLASS_COLUMNS)
        )
        if files and classes:  # the header; what stands above it is a title
            file_column, class_column, width = files[0], classes[0], len(cells)
            rows = [row for row in rows[position + 1 :] if row[1] != cells]
            break
    truths: dict[str, int] = {}
    for line, cells in rows:
        if not max(file_column, class_column) < len(cells) <= width:
            raise RequestError(
                f"{path}, line {line}: {len(cells)} columns instead of {width}.", _FORMAT
            )
        label = _label(cells[class_column], labels, f"{path}, line {line}")
        if truths.setdefault(cells[file_column], label) != label:
            raise RequestError(
                f"{path}, line {line}: {cells[file_column]} has two classes.", "Keep one."
            )
    if not truths:
        raise RequestError(f"{path} names no image.", _FORMAT)
    return truths


def _rows(path: Path) -> list[tuple[int, list[str]]]:
    """The lines that hold something, with their numbers, as cells."""
    lines = read_text(path).split("\n")
    filled = [line for line in lines if line.strip()]
    delimiter = next(
        (d for d in "\t;,|" if 2 * sum(d in line for line in filled) > len(filled)), None
    )
    rows = []
    for number, line in enumerate(lines, 1):
        parts = (
            next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            if delimiter
            else line.rsplit(None, 1)
        )
        cells = [part.strip() for part in parts]
        while cells and not cells[-1]:
            cells.pop()
        if cells and not cells[0].startswith("#"):
            rows.append((number, cells))
    return rows


def _label(text: str, labels: Sequence[str], place: str, fix: str = _FORMAT) -> int:
    named = [label for label, name in enumerate(labels) if name == text]
    named = named or [n for n, name in enumerate(labels) if name.casefold() == text.casefold()]
    if len(named) == 1:
        return named[0]
    with suppress(ValueError):  # spreadsheets and numpy write whole numbers as floats
        if text.isascii() and (number := float(text)).is_integer() and 0 <= number < len(labels):
            return int(number)
    problem = "names several" if named else "is not one"
    raise RequestError(f"{place}: {text!r} {problem} of the model's {len(labels)} classes.", fix)


class ClassificationMeter(ImageMeter["ClassificationAdapter"]):
    """Measures what a classifier has lost, in top-1 accuracy.

    Without labels, an answer is as likely to be right as the FP32 model takes it to be among its
    five best. So a swap of two classes that were nearly tied costs nearly nothing. Swaps are rare,
    and few images can miss them all. So each image's error is also tried on every other's scores.
    """

    metric = "top1"

    def __init__(self, adapter: ClassificationAdapter, request: Request) -> None:
        super().__init__(adapter, request)
        self.all_or_nothing = self.labelled

    def read_labels(self, folder: Path, annotations: Path) -> Any:
        return labelled_images(self._adapter.labels, folder, annotations)

    def guess(self, outputs: Tensors, feeds: Tensors, sample: Tensors | None) -> Classes:
        best = self.read(outputs, feeds, sample)
        return Classes(best.labels[: _TOP_K + 1], best.scores[: _TOP_K + 1])

    def read(self, outputs: Tensors, feeds: Tensors, sample: Tensors | None) -> Classes:
        scores = self._adapter.activate(outputs[LOGITS])[0]
        order = np.argsort(-scores, kind="stable")
        return Classes(order, scores[order])

    def tally(self, truth: int | Classes, result: Classes) -> float | Array:
        """Without labels: by FP32 rank, the chances, the log scores, and the errors of those."""
        sound = np.isfinite(result.scores).all()
        if not isinstance(truth, Classes):
            return float(sound and result.labels[0] == truth)
        probabilities = truth.scores * (np.arange(len(truth.scores)) < _TOP_K)
        scores = result.scores[np.argsort(result.labels)]
        given = scores[truth.labels]
        # The last rank stands for every class beyond the rivals.
        given[-1] = np.delete(scores, truth.labels[:-1]).max()
        before, after = (np.log(np.maximum(each, _EPSILON)) for each in (truth.scores, given))
        return np.stack(
            [
                probabilities / max(probabilities.sum(), _EPSILON),
                before,
                after - before + (0 if sound else np.nan),
            ]
        )

    def scorer(self, tallies: Sequence[Any]) -> Callable[[Array], float]:
        if np.ndim(tallies[0]) == 0:
            return super().scorer(tallies)
        probabilities, scores, errors = np.stack(tallies, axis=1)
        chosen = (scores[:, None] + errors).argmax(2)
        right = np.take_along_axis(probabilities, chosen, 1) * np.isfinite(errors).all(1)
        return lambda times: 100 * float(times @ right @ times / times.sum() ** 2)

    def own_scorer(self, tallies: Sequence[Any]) -> Callable[[Array], float]:
        """Each image with its own error alone. Those of another network are no noise."""
        if np.ndim(tallies[0]):
            tallies = [
                odds[(logs + errors).argmax()] * np.isfinite(errors).all()
                for odds, logs, errors in tallies
            ]
        return super().scorer(tallies)

    def class_scorers(self, truths: Sequence[Any], tallies: Sequence[Any]) -> ClassScorers:
        labels = np.array([t.labels[0] if isinstance(t, Classes) else t for t in truths])

        def among(rows: Array) -> tuple[Callable[[Array], float], int]:
            score = self.own_scorer([tallies[row] for row in rows])
            return lambda times: score(times[rows]) if times[rows].any() else np.nan, len(rows)

        return {label: among(np.flatnonzero(labels == label)) for label in set(labels.tolist())}

    def sensor(self, outputs: Tensors, feeds: Tensors) -> Callable[[Tensors], float]:
        """The squared change of the best logits, apart from a shift of them all."""
        logits = outputs[LOGITS][0]
        best = np.argsort(-logits)[: 2 * _TOP_K]
        return lambda others: float((others[LOGITS][0, best] - logits[best]).var())

    def distance(self, expected: Tensors, actual: Tensors) -> float:
        wanted, given = expected["scores"], actual["scores"]
        return float(np.abs(wanted - given).sum() / max(wanted.sum() + given.sum(), 1))
