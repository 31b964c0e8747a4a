"""Upstream's tensors. Those without NMS attach to decoded outputs, and the others to final ones.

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
from graphport_vision import DECODED_BOXES, DECODED_SCORES, Decoding, Detector

_DISTANCES = "distances left, top, right, bottom from the cell's centre, in strides"
_MASK_PARTS = ("mask_coefficients", "prototypes")
_CHANNELS_LAST, _CHANNELS_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]


def _require_form(conversion: Conversion, outputs: str) -> Detector:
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
    _require_form(conversion, "decoded")
    boxes, scores, *rest = output_specs(graph)
    editor = GraphEditor(graph, "yolo-world")
    editor.set_outputs([(editor[spec.name], spec) for spec in (scores, boxes, *rest)])
    return editor.finish()


def read_boxes(outputs: Tensors, feeds: Tensors, description: Mapping[str, Any]) -> Tensors:
    return outputs


def attach_distances(graph: onnx.ModelProto, conversion: Conversion) -> onnx.ModelProto:
    decoding = _require_form(conversion, "decoded").decoding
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
    decoding = _require_form(conversion, "decoded").decoding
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


PRE_TOPK = 1000
_MOST_PLUGIN_CANDIDATES = 4096
_DOMAIN = "TRT"


def attach_standard(graph: onnx.ModelProto, conversion: Conversion) -> onnx.ModelProto:
    _require_form(conversion, "final")
    count, *rest = output_specs(graph)
    editor = GraphEditor(graph, "yolo-world")
    narrow = editor[count.name]
    narrow.name = "num_dets_int32"
    wide = editor.cast(narrow, "int64"), count.model_copy(update={"dtype": "int64"})
    editor.set_outputs([wide, *((editor[spec.name], spec) for spec in rest)])
    return editor.finish()


def read_detections(outputs: Tensors, feeds: Tensors, description: Mapping[str, Any]) -> Tensors:
    return {**outputs, "num_dets": outputs["num_dets"].astype(np.int32)}


def attach_efficient(graph: onnx.ModelProto, conversion: Conversion) -> onnx.ModelProto:
    selection = _for_a_plugin(conversion).selection
    editor = GraphEditor(graph, "yolo-world")
    outputs = editor.multi_op(
        "EfficientNMS_TRT",
        4,
        editor[DECODED_BOXES],
        editor[DECODED_SCORES],
        background_class=-1,
        box_coding=0,
        iou_threshold=float(selection.iou_threshold),
        max_output_boxes=selection.max_detections,
        plugin_version="1",
        score_activation=0,
        score_threshold=float(selection.score_threshold),
    )
    return _finish(editor, graph, list(outputs), spare_label=0)


def attach_batched(
    graph: onnx.ModelProto, conversion: Conversion, pre_topk: int = PRE_TOPK
) -> onnx.ModelProto:
    detector = _for_a_plugin(conversion)
    selection, candidates = detector.selection, min(pre_topk, _MOST_PLUGIN_CANDIDATES)
    if selection.max_detections > candidates:
        raise RequestError(
            f"BatchedNMSDynamic_TRT cannot keep {selection.max_detections} of {candidates} boxes.",
            f"Keep --keep-topk within --pre-topk and {_MOST_PLUGIN_CANDIDATES}.",
        )
    editor = GraphEditor(graph, "yolo-world")
    *outputs, classes = editor.multi_op(
        "BatchedNMSDynamic_TRT",
        4,
        editor.along("Unsqueeze", editor[DECODED_BOXES], [2]),
        editor[DECODED_SCORES],
        backgroundLabelId=-1,
        caffeSemantics=1,
        clipBoxes=0,
        iouThreshold=float(selection.iou_threshold),
        isNormalized=0,
        keepTopK=selection.max_detections,
        numClasses=detector.decoding.classes,
        plugin_version="1",
        scoreBits=16,
        scoreThreshold=float(selection.score_threshold),
        shareLocation=1,
        topK=candidates,
    )
    return _finish(editor, graph, [*outputs, editor.cast(classes, "int32")], spare_label=-1)


def _for_a_plugin(conversion: Conversion) -> Detector:
    detector = _require_form(conversion, "final")
    if detector.decoding.masks:
        raise RequestError(
            "TensorRT's NMS plugins do not say which boxes they kept, so the masks would be lost.",
            "Add --without-nms, or convert the checkpoint into a bundle with --backend tensorrt.",
        )
    return detector


def _finish(
    editor: GraphEditor, graph: onnx.ModelProto, outputs: list[ir.Value], spare_label: int
) -> onnx.ModelProto:
    node = outputs[0].producer()
    assert node is not None
    node.domain = _DOMAIN
    *specs, labels = output_specs(graph)
    meaning = f"the text's place, from 0; {spare_label} in spare rows"
    specs.append(labels.model_copy(update={"meaning": meaning}))
    for spec in specs:
        editor[spec.name].name = f"unused_{spec.name}"
    editor.set_outputs(list(zip(outputs, specs, strict=True)))
    finished = editor.finish()
    finished.opset_import.append(onnx.helper.make_opsetid(_DOMAIN, 1))
    return finished
