"""Reading, verifying and drawing text polygons, from maps or from instance masks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image

from graphport.plugin import Capabilities, Extent, Model, Plan, Request, Tensors
from graphport_vision._adapter import TIE, MapsAdapter, Predict
from graphport_vision._description import Array, leeway_of
from graphport_vision._detection import plan as detection
from graphport_vision._detection.description import Detections
from graphport_vision._detection.rows import RowsAdapter
from graphport_vision._drawing import Pen, colour_of
from graphport_vision._preprocess import to_original
from graphport_vision._text import metrics
from graphport_vision._text.description import (
    TEXT_MAP,
    Disks,
    Growing,
    InstanceRegions,
    TextDetector,
    TextInstances,
    TextRegions,
)
from graphport_vision._text.polygons import disk_regions, grown_regions, outlines, regions_of

_PIXEL_TOLERANCE, _SCORE_TOLERANCE = 0.05, 1e-3


class TextDetectionAdapter(MapsAdapter[TextDetector]):
    maps = (TEXT_MAP,)
    described = TextDetector

    def interpret(self, outputs: Tensors, sample: Tensors) -> TextRegions:
        maps, rule = outputs[TEXT_MAP][0], self.model.outlining
        if isinstance(rule, Growing):
            found = grown_regions(maps, rule)
        else:
            found = disk_regions(maps, rule) if isinstance(rule, Disks) else outlines(maps, rule)
        found.sort(key=lambda each: -each[0])
        polygons = tuple(to_original(polygon, sample) for _, polygon in found)
        return TextRegions(polygons, np.array([score for score, _ in found], np.float32))

    def record(self, result: TextRegions, maps: Tensors, sample: Tensors) -> Mapping[str, Array]:
        """A region is tied if it comes from these maps, and not from slightly other ones."""
        values = maps[TEXT_MAP]
        tie: Array | float = float(TIE * leeway_of(sample) * np.abs(values).max())
        if isinstance(self.model.outlining, Growing):  # a shift would leave distances as they are
            tie = tie + np.float32(TIE) * values

        def survives(change: Array | float) -> Array:
            others = self.interpret({TEXT_MAP: values + change}, sample)
            return _matched(result, others, sample)

        return {
            "points": np.concatenate([np.zeros((0, 2), np.float32), *result.polygons]),
            "lengths": np.array(list(map(len, result.polygons)), np.int32),
            "scores": result.scores,
            "tied": survives(0) & ~(survives(tie) & survives(-tie)),
        }

    def compare(
        self, step: str, expected: Tensors, actual: Tensors, sample: Tensors
    ) -> tuple[int, str | None]:
        for ours, theirs, who in ((actual, expected, "model"), (expected, actual, "source")):
            regions = regions_of(ours)
            paired = _matched(regions, regions_of(theirs), sample)
            for index in np.flatnonzero(~paired & ~ours["tied"]):
                return 0, f"the {who} alone finds text with score {regions.lines()[index]}"
        return int(paired.sum()), None

    def recorded_result(self, record: Tensors) -> TextRegions:
        return regions_of(record)

    def draw(self, picture: Image.Image, result: TextRegions) -> None:
        draw_regions(picture, result)

    def annotated(self, folder: Path, annotations: Path) -> Sequence[Path]:
        return list(metrics.read_labels(folder, annotations, "polygon"))

    def score(self, predict: Predict, images: Path, annotations: Path) -> Mapping[str, float | int]:
        return metrics.score_regions(predict, images, annotations)


def draw_regions(picture: Image.Image, regions: TextRegions) -> None:
    pen = Pen(picture)
    for polygon, score in zip(regions.polygons[::-1], regions.scores[::-1], strict=True):
        pen.outline(polygon, f"{score:.2f}", colour_of(0))


def _matched(ours: TextRegions, theirs: TextRegions, sample: Tensors) -> Array:
    def has_match(polygon: Array, score: float) -> bool:
        near = np.flatnonzero(np.abs(theirs.scores - score) <= _SCORE_TOLERANCE * leeway_of(sample))
        alike = (each for i in near if (each := theirs.polygons[i]).shape == polygon.shape)
        return any(
            (np.abs(each - polygon) * sample["scale"]).max() <= _PIXEL_TOLERANCE for each in alike
        )

    return np.array(list(map(has_match, ours.polygons, ours.scores)), bool)


def plan_instances(
    model: Model, request: Request, batch: Extent | None, capabilities: Capabilities
) -> Plan:
    return detection.plan(model, request, batch, capabilities, TextInstances)


class TextInstancesAdapter(RowsAdapter):
    """Outlines a detector's masks. Its boxes and masks are verified as any detector's are."""

    described = TextInstances
    model: TextInstances

    def interpret(self, outputs: Tensors, sample: Tensors) -> TextRegions:
        return self._regions(super().interpret(outputs, sample))

    def source_result(self, reference: Any, image: Array, sample: Tensors) -> TextRegions:
        return self._regions(super().source_result(reference, image, sample))

    def recorded_result(self, record: Tensors) -> TextRegions:
        return self._regions(super().recorded_result(record))

    def draw(self, picture: Image.Image, result: TextRegions) -> None:
        draw_regions(picture, result)

    def annotated(self, folder: Path, annotations: Path) -> Sequence[Path]:
        return list(metrics.read_labels(folder, annotations, "polygon"))

    def score(self, predict: Predict, images: Path, annotations: Path) -> Mapping[str, float | int]:
        return metrics.score_regions(predict, images, annotations)

    def _regions(self, found: Detections) -> TextRegions:
        polygons, scores = [], []
        for mask, score in zip(found.masks or (), found.scores, strict=False):
            pixels = mask.astype(np.uint8)
            for contour in cv2.findContours(pixels, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_NONE)[0]:
                if len(contour) >= 3:
                    quad = self.model.shape == "quad"
                    points = cv2.boxPoints(cv2.minAreaRect(contour)) if quad else contour[:, 0]
                    polygons.append(points.astype(np.float32))
                    scores.append(score)
        boxes = replace(found, masks=None)
        return InstanceRegions(tuple(polygons), np.array(scores, np.float32), boxes)
