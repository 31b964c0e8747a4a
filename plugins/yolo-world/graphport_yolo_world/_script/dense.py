"""Upstream's tensors without NMS. Each is attached to a graph with decoded outputs.

Reading gives those outputs back, so verification and ``run`` go through the file's own tensors.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from graphport.graphs import GraphEditor, output_specs
from graphport.plugin import Conversion, RequestError, Tensors, TensorSpec
from graphport_vision import Decoding, Detector

_DISTANCES = "distances left, top, right, bottom from the cell's centre, in strides"
_MASK_PARTS = ("mask_coefficients", "prototypes")
_CHANNELS_LAST, _CHANNELS_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]


def require_form(conversion: Conversion, outputs: str) -> Detector:
    detector = Detector.model_validate(conversion.plan.description)
    fixed = set(conversion.plan.axes) <= {"batch"}
    if detector.outputs != outputs or detector.embed_preprocess or not fixed:
        raise RequestError(
            f"This contract is made from {outputs} outputs, with a float input of one size "
            "and fixed texts.",
            "Ask for those, or use the yolo-world command.",
        )
    return detector


def attach_boxes(graph: onnx.ModelProto, conversion: Conversion) -> onnx.ModelProto:
    require_form(conversion, "decoded")
    boxes, scores, *rest = output_specs(graph)
    editor = GraphEditor(graph, "yolo-world")
    editor.set_outputs([(editor[spec.name], spec) for spec in (scores, boxes, *rest)])
    return editor.finish()


def read_boxes(outputs: Tensors, feeds: Tensors, description: Mapping[str, Any]) -> Tensors:
    return outputs


def attach_distances(graph: onnx.ModelProto, conversion: Conversion) -> onnx.ModelProto:
    decoding = require_form(conversion, "decoded").decoding
    boxes, scores, *rest = output_specs(graph)
    editor = GraphEditor(graph, "yolo-world")
    editor["boxes"].name = "unused_boxes"
    levels = [_distances(editor, editor[level.boxes], decoding) for level in decoding.levels]
    distances = editor.op("Concat", *levels, axis=1)
    editor.set_outputs(
        [
            (editor["scores"], scores),
            (distances, boxes.model_copy(update={"meaning": _DISTANCES})),
            *((editor[spec.name], spec) for spec in rest),
        ]
    )
    return editor.finish()


def read_distances(outputs: Tensors, feeds: Tensors, description: Mapping[str, Any]) -> Tensors:
    decoding = Detector.model_validate(description).decoding
    return {**outputs, "boxes": _boxes(outputs["boxes"], feeds, decoding)}


def _attach_maps(graph: onnx.ModelProto, conversion: Conversion, *, nhwc: bool) -> onnx.ModelProto:
    decoding = require_form(conversion, "decoded").decoding
    batch, _, height, width = conversion.plan.inputs[0].shape
    editor = GraphEditor(graph, "yolo-world")
    # Upstream's reparameterized head leaves the bins as they are.
    keeps_bins = getattr(conversion.model.network, "reparameterized", False)

    def output(
        name: str, planes: ir.Value, channels: int, stride: int, meaning: str
    ) -> tuple[ir.Value, TensorSpec]:
        shape = (batch, channels, int(height) // stride, int(width) // stride)
        if nhwc:
            shape = (batch, *shape[2:], channels)
            planes = editor.op("Transpose", planes, perm=_CHANNELS_LAST)
        else:  # the raw maps keep their names, for verification
            planes = editor.op("Identity", planes)
        return planes, TensorSpec(name=name, dtype="float32", shape=shape, meaning=meaning)

    outputs, mask_outputs = [], []
    count = decoding.masks.coefficients if decoding.masks else None
    for level in decoding.levels:
        sides, stride = editor[level.boxes], level.stride
        if not keeps_bins:
            sides = editor.op("Transpose", _distances(editor, sides, decoding), perm=[0, 2, 1])
            sides = editor.op("Reshape", sides, [0, 4, int(height) // stride, -1])
        channels = decoding.classes + 4 * (decoding.bins if keeps_bins else 1)
        meaning = f"a logit for each text, then {'bins of the ' * keeps_bins}{_DISTANCES}"
        joined = editor.op("Concat", editor[level.scores], sides, axis=1)
        outputs.append(output(f"stride_{stride}", joined, channels, stride, meaning))
        if count and level.mask_coefficients:
            planes = editor[level.mask_coefficients]
            mask_outputs.append(output(f"mask_coefficients_{stride}", planes, count, stride, ""))
    if count:
        mask_outputs.append(output("mask_prototypes", editor["prototypes"], count, 4, ""))
    editor.set_outputs([*outputs, *mask_outputs])
    return editor.finish()


def _read_maps(
    outputs: Tensors, feeds: Tensors, description: Mapping[str, Any], *, nhwc: bool
) -> Tensors:
    decoding = Detector.model_validate(description).decoding
    maps = [each.transpose(_CHANNELS_FIRST) if nhwc else each for each in outputs.values()]

    def rows(levels: Sequence[NDArray[Any]]) -> NDArray[Any]:
        joined = np.concatenate([each.reshape(*each.shape[:2], -1) for each in levels], axis=2)
        return joined.transpose(0, 2, 1)

    count = len(decoding.levels)
    logits, sides = np.split(rows(maps[:count]), [decoding.classes], axis=2)
    if sides.shape[2] > 4:
        bins = sides.reshape(*sides.shape[:2], 4, -1)
        powers = np.exp(bins - bins.max(axis=3, keepdims=True))
        sides = powers @ np.arange(bins.shape[3], dtype=np.float32) / powers.sum(axis=3)
    decoded = {"boxes": _boxes(sides, feeds, decoding), "scores": np.exp(-np.logaddexp(0, -logits))}
    if decoding.masks:
        decoded |= dict(zip(_MASK_PARTS, (rows(maps[count:-1]), maps[-1]), strict=True))
    return decoded


attach_maps, read_maps = partial(_attach_maps, nhwc=False), partial(_read_maps, nhwc=False)
attach_maps_nhwc, read_maps_nhwc = partial(_attach_maps, nhwc=True), partial(_read_maps, nhwc=True)


def _distances(editor: GraphEditor, box_map: ir.Value, decoding: Decoding) -> ir.Value:
    """[B, H x W, 4]: the expectation of each side's bins."""
    cells = editor.op("Transpose", box_map, perm=_CHANNELS_LAST)
    shares = editor.op("Softmax", editor.op("Reshape", cells, [0, -1, decoding.bins]), axis=2)
    steps = np.arange(decoding.bins, dtype=np.float32)[:, None]
    return editor.op("Reshape", editor.op("MatMul", shares, steps), [0, -1, 4])


def _boxes(distances: NDArray[Any], feeds: Tensors, decoding: Decoding) -> NDArray[Any]:
    height, width = feeds["images"].shape[2:]
    cells = []
    for level in decoding.levels:
        y, x = np.indices((height // level.stride, width // level.stride)).reshape(2, -1) + 0.5
        cells.append(np.stack([x, y, x, y, np.full_like(x, level.stride)], axis=1))
    centres, strides = np.split(np.concatenate(cells), [4], axis=1)
    return np.asarray((centres + distances * [-1, -1, 1, 1]) * strides, np.float32)
