"""YOLOv3 cut at mmdeploy's mark: one map for each level, as its last convolution gives it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from graphport.graphs import GraphEditor
from graphport.plugin import RequestError, Tensors
from graphport_vision import Detector

MEANING = "for each anchor: x, y, width, height, objectness and the classes, all before sigmoid"


def whole_maps(
    editor: GraphEditor, shapes: Mapping[str, tuple[int | str, ...]], description: Mapping[str, Any]
) -> list[tuple[ir.Value, tuple[int | str, ...]]]:
    """The tensors that the raw network splits into scores, boxes and objectness."""
    decoding = Detector.model_validate(description).decoding
    if decoding.coder != "yolov3":
        raise RequestError(
            "The deploy config cuts the model at yolo_head, a mark that only YOLOv3 has.",
            "For another detector's maps, use the main command, with --outputs raw.",
        )
    maps = []
    for level in decoding.levels:
        value = editor[level.scores]
        while (node := value.producer()) and node.op_type != "Conv" and node.inputs[0]:
            value = node.inputs[0]
        batch, _, *sides = shapes[level.scores]
        maps.append((value, (batch, len(level.priors) * (5 + decoding.classes), *sides)))
    return maps


def split_maps(outputs: Tensors, description: Mapping[str, Any]) -> Tensors:
    levels = Detector.model_validate(description).decoding.levels
    parts = {}
    for level, whole in zip(levels, outputs.values(), strict=True):
        batch, _, *sides = whole.shape
        by_anchor = whole.reshape(batch, len(level.priors), -1, *sides)
        places = {level.scores: slice(5, None), level.boxes: slice(4), level.factors: slice(4, 5)}
        for name, place in places.items():
            parts[str(name)] = by_anchor[:, :, place].reshape(batch, -1, *sides)
    return parts
