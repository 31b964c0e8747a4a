"""Panoptic quality (PQ), for ``eval`` and for the accuracy budget."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from graphport.plugin import Request, RequestError, Tensors
from graphport_vision._adapter import ImageAdapter, Predict
from graphport_vision._annotations import (
    Category,
    CocoImage,
    Entry,
    Id,
    match_categories,
    read_annotations,
)
from graphport_vision._description import Array
from graphport_vision._files import locate
from graphport_vision._images import read_image
from graphport_vision._metrics import ImageMeter, on_grid, relative_change
from graphport_vision._panoptic.description import (
    QUERY_LOGITS,
    QUERY_MASKS,
    Segments,
    StackedSegmenter,
)
from graphport_vision._panoptic.segments import differing_pixels, intersection_table

#: The estimate looks at a grid of so many pixels a side.
_GRID = 128


class _Segment(Entry):
    id: int
    category_id: Id
    iscrowd: bool = False


class _Annotation(Entry):
    image_id: Id
    file_name: str
    segments_info: list[_Segment]


class _Dataset(Entry):
    images: list[CocoImage]
    annotations: list[_Annotation]
    categories: list[Category]


@dataclass(frozen=True)
class Truth:
    #: As in ``Segments``.
    mask: Array
    labels: Array
    crowds: Array


class PanopticLabels:
    """A JSON file, and beside it a folder of the same name with a PNG of ids for each image."""

    def __init__(self, labels: Sequence[str], folder: Path, annotations: Path) -> None:
        fix = "Give one like panoptic_val2017.json, with its folder of PNG files beside it."
        dataset = read_annotations(_Dataset, annotations, "a COCO panoptic file", fix)
        self._masks = annotations.with_suffix("")
        if not self._masks.is_dir():
            raise RequestError(f"There is no folder {self._masks}.", fix)
        used = (s.category_id for each in dataset.annotations for s in each.segments_info)
        self._label_of = match_categories(dataset.categories, used, labels, annotations)
        by_id = {each.image_id: each for each in dataset.annotations}
        named = {each.file_name: by_id[each.id] for each in dataset.images if each.id in by_id}
        self.images = {
            path: named[name] for name, path in locate(list(named), folder, annotations).items()
        }

    def truth(self, path: Path, size: Sequence[int]) -> Truth:
        annotation = self.images[path]
        file = self._masks / Path(annotation.file_name).name
        ids = read_image(file) @ np.array([256**2, 256, 1])
        if list(ids.shape) != list(size):
            raise RequestError(
                f"{path} is {size[0]}x{size[1]}, and {file} is {ids.shape[0]}x{ids.shape[1]}.",
                "Give the images as they were annotated, not resized or turned.",
            )
        known = [each for each in annotation.segments_info if each.category_id in self._label_of]
        mask = np.full(ids.shape, -1, np.int32)
        for number, segment in enumerate(known):
            mask[ids == segment.id] = number
        labels = np.array([self._label_of[each.category_id] for each in known], np.intp)
        return Truth(mask, labels, np.array([each.iscrowd for each in known], bool))


def tally(truth: Truth, mask: Array, labels: Array, classes: int) -> Array:
    """[3, classes]: the sum of the matches' IoU, their number, and the segments without one."""
    table = intersection_table(truth.mask, mask, len(truth.labels), len(labels))
    shared, in_void = table[:-1, :-1], table[-1, :-1]
    true_areas, areas = table.sum(1)[:-1], table.sum(0)[:-1]
    alike = truth.labels[:, None] == labels
    ious = shared / np.maximum(true_areas[:, None] + areas - shared - in_void, 1)
    matched = alike & ~truth.crowds[:, None] & (ious > 0.5)
    unknown = in_void + (shared * alike)[truth.crowds].sum(0)
    missed = ~matched.any(1) & ~truth.crowds & (true_areas > 0)
    stray = ~matched.any(0) & (unknown <= areas / 2) & (areas > 0)
    rows, _ = np.nonzero(matched)
    unmatched = np.concatenate([truth.labels[missed], labels[stray]])
    parts = ((truth.labels[rows], ious[matched]), (truth.labels[rows], None), (unmatched, None))
    return np.stack([np.bincount(each, weights, classes) for each, weights in parts])


def figures(total: Array) -> dict[str, float]:
    """In points, from 0 to 100, over the classes that occur."""
    ious, matches, unmatched = total[:, total[1:].sum(0) > 0]
    wanted = matches + unmatched / 2
    parts = {"PQ": ious / wanted, "SQ": ious / np.maximum(matches, 1e-9), "RQ": matches / wanted}
    return {name: 100 * float(each.mean()) if each.size else np.nan for name, each in parts.items()}


def score_segments(
    predict: Predict, labels: Sequence[str], folder: Path, annotations: Path
) -> dict[str, float | int]:
    annotated, total = PanopticLabels(labels, folder, annotations), np.zeros((3, len(labels)))
    count = 0
    for path, pixels in predict.each_image(list(annotated.images)):
        count += 1
        found = predict(pixels)
        total += tally(
            annotated.truth(path, found.mask.shape), found.mask, found.labels, len(labels)
        )
    if not total.any():
        raise RequestError(
            f"{annotations} has no segment of the model's classes in these images.",
            "Give annotations that belong to the images.",
        )
    return {**figures(total), "images": count}


class PanopticMeter(ImageMeter[ImageAdapter[Any]]):
    """Measures what a panoptic model has lost, in PQ. Without labels, FP32's results stand in."""

    metric = "PQ"

    def __init__(self, adapter: Any, request: Request) -> None:
        self._sensed: tuple[str, ...] = (QUERY_LOGITS, QUERY_MASKS)
        if isinstance(model := adapter.model, StackedSegmenter):
            assert model.decoding.rows
            self._sensed = model.decoding.rows.steady
            raw = model.model_copy(update={"outputs": "raw"})
            adapter = type(adapter)(raw.as_json(), adapter.labels, Request())
        super().__init__(adapter, request)

    def read_labels(self, folder: Path, annotations: Path) -> Any:
        return PanopticLabels(self._adapter.labels, folder, annotations)

    def label(self, item: Any, sample: Tensors) -> Path:
        return Path(item)

    def sensor(self, outputs: Tensors, feeds: Tensors) -> Callable[[Tensors], float]:
        return relative_change(outputs, self._sensed)

    def guess(self, outputs: Tensors, feeds: Tensors, sample: Tensors | None) -> Truth:
        found = self.read(outputs, feeds, sample)
        # A pixel without a segment would excuse whatever the reduced model puts there.
        labels = np.append(found.labels, len(self._adapter.labels))
        mask = on_grid(found.mask, _GRID) % len(labels)
        return Truth(mask.astype(np.int16), labels, np.zeros(len(labels), bool))

    def tally(self, truth: Path | Truth, result: Segments) -> Array:
        classes = len(self._adapter.labels)
        if isinstance(truth, Path):
            labelled = self._truths.truth(truth, result.mask.shape)
            return tally(labelled, result.mask, result.labels, classes)
        return tally(truth, on_grid(result.mask, _GRID), result.labels, classes + 1)[:, :classes]

    def scorer(self, tallies: Sequence[Array]) -> Callable[[Array], float]:
        stacked = np.stack(tallies)
        return lambda times: figures(np.tensordot(times, stacked, 1))["PQ"]

    def distance(self, expected: Tensors, actual: Tensors) -> float:
        if expected["segments"].shape != actual["segments"].shape:
            return 1
        return differing_pixels(expected, actual) / expected["segments"].size
