"""H-mean for detection and word accuracy for recognition, on mmocr's annotation files."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

import numpy as np

from graphport.plugin import RequestError, Tensors
from graphport_vision._adapter import MapsAdapter, Predict
from graphport_vision._annotations import Entry, read_annotations
from graphport_vision._description import Array
from graphport_vision._detection.average_precision import Objects, Tally
from graphport_vision._detection.metrics import DetectionMeter
from graphport_vision._files import locate
from graphport_vision._metrics import ImageMeter, relative_change
from graphport_vision._text import polygons
from graphport_vision._text.description import InstanceRegions, Text, TextRegions
from graphport_vision._text.polygons import areas, regions_of, shared_areas

#: mmocr reports the best H-mean among these lowest scores.
_THRESHOLDS = np.arange(3, 9) / 10
_IOU_THRESHOLD = 0.5

#: A region that the FP32 model is less sure of may come or go.
_CONFIDENT_SCORE = 0.5


class Instance(Entry):
    polygon: list[float] | None = None
    ignore: bool = False
    text: str | None = None


class _Image(Entry):
    img_path: str
    instances: list[Instance]


class _Dataset(Entry):
    data_list: list[_Image]


def read_labels(folder: Path, annotations: Path, needed: str) -> dict[Path, list[Instance]]:
    """``needed`` is "polygon" or "text"."""
    fix = f"Give mmocr's JSON: a data_list of img_path and instances, each with a {needed}."
    images = read_annotations(_Dataset, annotations, "an mmocr annotation file", fix).data_list
    for image in images:
        if needed == "text":
            usable = len(image.instances) == 1 and image.instances[0].text is not None
        else:
            lengths = [len(each.polygon or ()) for each in image.instances]
            usable = all(length >= 6 and length % 2 == 0 for length in lengths)
        if not usable:
            raise RequestError(f"{annotations} has no usable {needed} for {image.img_path}.", fix)
    paths = locate([image.img_path for image in images], folder, annotations)
    return {paths[each.img_path]: each.instances for each in images if each.img_path in paths}


def region_tally(truths: Sequence[Instance], found: TextRegions) -> Array:
    """[thresholds, 3]: the regions that are right, those that were found, and the true ones."""
    polygons = [np.reshape(each.polygon or (), (-1, 2)) for each in truths]
    ignored = np.array([each.ignore for each in truths], bool)
    shared, sizes = shared_areas(polygons, found.polygons), areas(found.polygons)
    counted = ~(shared[ignored] > _IOU_THRESHOLD * sizes).any(0)
    close = (shared > _IOU_THRESHOLD * (areas(polygons)[:, None] + sizes - shared))[~ignored]
    rows = []
    for threshold in _THRESHOLDS:
        taken = counted & (found.scores >= threshold)
        free = taken.copy()
        for candidates in close:
            free[np.flatnonzero(candidates & free)[:1]] = False
        rows.append((taken.sum() - free.sum(), taken.sum(), len(close)))
    return np.array(rows)


def region_figures(tally: Array) -> dict[str, float]:
    """In points, from 0 to 100."""
    right, found, true = tally.T
    means = 2 * right / np.maximum(found + true, 1)
    best = means.argmax()
    shares = (means[best], right[best] / max(found[best], 1), right[best] / max(true[best], 1))
    return {
        k: 100 * float(v) for k, v in zip(("H-mean", "precision", "recall"), shares, strict=True)
    }


def score_regions(predict: Predict, folder: Path, annotations: Path) -> dict[str, float | int]:
    labels = read_labels(folder, annotations, "polygon")
    tallies = [
        region_tally(labels[path], predict(x)) for path, x in predict.each_image(list(labels))
    ]
    total = np.sum(tallies, 0)
    return {**region_figures(total), "images": len(tallies), "objects": int(total[0, 2])}


def plain(text: str) -> str:
    """Without case and symbols, as published figures are made."""
    return "".join(filter(str.isalnum, text.lower()))


def score_words(predict: Predict, folder: Path, annotations: Path) -> dict[str, float | int]:
    labels = read_labels(folder, annotations, "text")
    pairs = [
        (labels[path][0].text or "", predict(x).text)
        for path, x in predict.each_image(list(labels))
    ]
    return {
        "word accuracy": 100 * float(np.mean([plain(a) == plain(b) for a, b in pairs])),
        "exact": 100 * float(np.mean([a == b for a, b in pairs])),
        "images": len(pairs),
    }


class _TextMeter(ImageMeter[MapsAdapter[Any]]):
    """Without labels, the FP32 model's results stand for the truth."""

    needed: str

    def read_labels(self, folder: Path, annotations: Path) -> Any:
        return read_labels(folder, annotations, self.needed)

    def sensor(self, outputs: Tensors, feeds: Tensors) -> Callable[[Tensors], float]:
        return relative_change(outputs, self._adapter.maps)


class RegionMeter(_TextMeter):
    metric, needed = "H-mean", "polygon"

    def guess(self, outputs: Tensors, feeds: Tensors, sample: Tensors | None) -> Any:
        found = self.read(outputs, feeds, sample)
        return [
            Instance(polygon=polygon.ravel().tolist(), ignore=score < _CONFIDENT_SCORE)
            for polygon, score in zip(found.polygons, found.scores.tolist(), strict=True)
        ]

    def tally(self, truth: list[Instance], result: TextRegions) -> Array:
        return region_tally(truth, result)

    def scorer(self, tallies: Sequence[Array]) -> Callable[[Array], float]:
        stacked = np.stack(tallies)

        def score(times: Array) -> float:
            total = np.tensordot(times, stacked, 1)
            return region_figures(total)[self.metric] if total[0, 2] else np.nan

        return score

    def distance(self, expected: Tensors, actual: Tensors) -> float:
        """The share of the regions' area that the two sides do not have in common."""
        wanted, given = (regions_of(side).polygons for side in (expected, actual))
        shared = polygons.shared_areas(wanted, given)
        total = polygons.areas(wanted).sum() + polygons.areas(given).sum()
        common = shared.max(0, initial=0).sum() + shared.max(1, initial=0).sum()
        return float(np.clip((total - common) / max(total, 1), 0, 1))


class InstancesMeter(DetectionMeter):
    """The AP of the boxes. A label's box is the one around its polygon."""

    def read_labels(self, folder: Path, annotations: Path) -> Any:
        return read_labels(folder, annotations, "polygon")

    def label(self, item: Any, sample: Tensors) -> Objects:
        instances = self._truths[item]
        points = [np.reshape(each.polygon, (-1, 2)) for each in instances]
        boxes = np.reshape([(each.min(0), each.max(0)) for each in points], (-1, 4))
        ignored = np.array([each.ignore for each in instances], bool)
        return Objects(boxes, np.zeros(len(boxes), np.intp), crowds=ignored)

    def tally(self, truth: Any, result: Any) -> tuple[Tally, bool]:
        outlined = isinstance(result, InstanceRegions)
        return super().tally(truth, result.instances if outlined else result)


class WordMeter(_TextMeter):
    metric, needed = "word accuracy", "text"
    all_or_nothing = True

    def guess(self, outputs: Tensors, feeds: Tensors, sample: Tensors | None) -> Any:
        return [Instance(text=self.read(outputs, feeds, sample).text)]

    def tally(self, truth: list[Instance], result: Text) -> bool:
        return plain(truth[0].text or "") == plain(result.text)

    def distance(self, expected: Tensors, actual: Tensors) -> float:
        """The share of the characters that differ, as far as the source is sure of its own."""
        wanted, given = (side["text"].tolist() for side in (expected, actual))
        sure = Text("", expected["scores"]).score
        return (1 - SequenceMatcher(None, wanted, given).ratio()) * sure
