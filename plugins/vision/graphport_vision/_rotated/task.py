"""Reading, drawing and scoring rotated boxes. They are verified as other detections are."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from graphport.plugin import Adapter, Request, RequestError, Tensors
from graphport_vision._adapter import Predict
from graphport_vision._description import Array
from graphport_vision._detection.boxes import canonical, rescaled
from graphport_vision._detection.description import Detector
from graphport_vision._detection.rows import RowsAdapter
from graphport_vision._detection.task import DetectionAdapter
from graphport_vision._drawing import Pen, colour_of
from graphport_vision._host_ops import HostOps
from graphport_vision._rotated.metrics import DotaLabels, score_rotated
from graphport_vision._rotated.result import RotatedDetections


class RotatedAdapter(DetectionAdapter):
    def source_result(self, reference: Any, image: Array, sample: Tensors) -> RotatedDetections:
        return RotatedDetections(**vars(super().source_result(reference, image, sample)))

    def recorded_result(self, record: Tensors) -> RotatedDetections:
        return RotatedDetections(**vars(super().recorded_result(record)))

    def draw(self, picture: Image.Image, result: RotatedDetections) -> None:
        pen, names, corners = Pen(picture), result.names, result.corners
        for index in reversed(range(len(result))):  # the best ones on top
            caption = f"{names[index]} {result.scores[index]:.2f}"
            pen.outline(corners[index], caption, colour_of(int(result.labels[index])))

    def annotated(self, folder: Path, annotations: Path) -> Sequence[Path]:
        return list(DotaLabels(self.labels, folder, annotations).objects)

    def score(self, predict: Predict, images: Path, annotations: Path) -> Mapping[str, float | int]:
        return score_rotated(predict, DotaLabels(self.labels, images, annotations))

    def in_original(self, found: Tensors, sample: Tensors) -> dict[str, Array]:
        rule = self.model.decoding.rotation
        assert rule
        boxes = canonical(HostOps(), found["boxes"], rule)
        return {**found, "boxes": rescaled(boxes, sample["scale"], sample["offset"], rule)}

    def _detections(self, found: Tensors, sample: Tensors) -> RotatedDetections:
        return RotatedDetections(**vars(super()._detections(found, sample)))


class _RotatedRowsAdapter(RotatedAdapter, RowsAdapter):
    pass


def adapter(description: Mapping[str, Any], labels: Sequence[str], request: Request) -> Adapter:
    decoding = Detector.model_validate(description).decoding
    if not decoding.rotation:
        raise RequestError("This model's boxes have no angle.", "Its task is detection.")
    return (_RotatedRowsAdapter if decoding.rows else RotatedAdapter)(description, labels, request)
