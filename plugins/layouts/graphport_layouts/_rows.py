"""From a file's outputs to the rows of a detector: as nodes, and apart from that in numpy."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from graphport.graphs import GraphEditor
from graphport.plugin import Tensors
from graphport_layouts._layouts import Columns, Layout
from graphport_vision import Detector


@dataclass(frozen=True)
class RowMaker:
    layout: Layout
    detector: Detector
    #: Of each keypoint: x, y, and maybe a score.
    values: int
    #: The outputs [B, N], which have no axis of columns.
    flat: frozenset[str]

    def read(self, outputs: Tensors, images: Any) -> Tensors:
        """The reference."""
        layout, decoding = self.layout, self.detector.decoding
        boxes, scores = layout.part(outputs, layout.boxes), layout.part(outputs, layout.scores)
        if layout.angle:
            boxes = np.concatenate([boxes, layout.part(outputs, layout.angle)], 2)
        elif layout.centres:
            x, y, width, height = np.moveaxis(boxes, 2, 0)
            boxes = np.stack([x - width / 2, y - height / 2, x + width / 2, y + height / 2], 2)
        if layout.shares:
            boxes = boxes * np.array(images.shape[:1:-1] * 2, np.float32)
        if layout.objectness:
            scores = scores * layout.part(outputs, layout.objectness)
        if layout.labels:
            boxes, scores = self._listed(boxes, scores, layout.part(outputs, layout.labels))
        rows = {"row_boxes": boxes, "row_scores": scores}
        if layout.keypoints:
            points = layout.part(outputs, layout.keypoints).reshape(
                *boxes.shape[:2], -1, self.values
            )
            rows |= {"row_keypoints": points[..., :2], "row_keypoint_scores": points[..., -1]}
        if layout.mask_coefficients and layout.prototypes:
            rows["row_mask_coefficients"] = layout.part(outputs, layout.mask_coefficients)
            rows["prototypes"] = outputs[layout.prototypes]
        return {name: np.ascontiguousarray(rows[name]) for name in decoding.maps}

    def _listed(self, boxes: Any, scores: Any, labels: Any) -> tuple[Any, Any]:
        most, classes = self.detector.selection.max_detections, self.detector.decoding.classes
        rows = np.zeros((len(boxes), most, 4 + classes), np.float32)
        for image, own in enumerate(scores[..., 0]):
            for row, place in enumerate(np.argsort(-own, kind="stable")[:most]):
                if 0 <= (label := int(labels[image, place, 0])) < classes:
                    rows[image, row, :4], rows[image, row, 4 + label] = (
                        boxes[image, place],
                        own[place],
                    )
        return rows[..., :4], rows[..., 4:]

    def attach(
        self, editor: GraphEditor, outputs: Mapping[str, ir.Value], images: ir.Value
    ) -> dict[str, ir.Value]:
        layout, op = self.layout, editor.op

        def part(columns: Columns) -> ir.Value:
            value = outputs[columns.output]
            if columns.output in self.flat:
                return editor.along("Unsqueeze", value, [2])
            value = editor.slice(value, 1 if layout.transposed else 2, columns.start, columns.end)
            return op("Transpose", value, perm=[0, 2, 1]) if layout.transposed else value

        boxes, scores = part(layout.boxes), part(layout.scores)
        if layout.angle:
            boxes = op("Concat", boxes, part(layout.angle), axis=2)
        elif layout.centres:
            centres, halves = (
                editor.slice(boxes, 2, 0, 2),
                op("Mul", editor.slice(boxes, 2, 2, 4), 0.5),
            )
            boxes = op("Concat", op("Sub", centres, halves), op("Add", centres, halves), axis=2)
        if layout.shares:
            far = op("Gather", op("Shape", images), [3, 2, 3, 2])
            boxes = op("Mul", boxes, editor.cast(far, "float32"))
        if layout.objectness:
            scores = op("Mul", scores, part(layout.objectness))
        if layout.labels:
            boxes, scores = self._listed_nodes(editor, boxes, scores, part(layout.labels))
        rows = {"row_boxes": boxes, "row_scores": scores}
        if layout.keypoints:
            points = op("Reshape", part(layout.keypoints), [0, 0, -1, self.values])
            rows["row_keypoints"] = editor.slice(points, 3, 0, 2)
            rows["row_keypoint_scores"] = op("Gather", points, self.values - 1, axis=3)
        if layout.mask_coefficients and layout.prototypes:
            rows["row_mask_coefficients"] = part(layout.mask_coefficients)
            rows["prototypes"] = outputs[layout.prototypes]
        return rows

    def _listed_nodes(self, editor: GraphEditor, *columns: ir.Value) -> tuple[ir.Value, ir.Value]:
        """A fixed number of rows, though the file may give any number."""
        op, most = editor.op, self.detector.selection.max_detections
        table = op("Pad", op("Concat", *columns, axis=2), [0, 0, 0, 0, most, 0])
        _, best = editor.multi_op("TopK", 2, editor.slice(table, 2, 4, 5), [most], axis=1)
        table = op("GatherElements", table, op("Tile", best, [1, 1, 6]), axis=1)
        classes = np.arange(self.detector.decoding.classes, dtype=np.float32)
        own = op("Equal", editor.slice(table, 2, 5, 6), classes)
        return editor.slice(table, 2, 0, 4), op("Where", own, editor.slice(table, 2, 4, 5), 0.0)
