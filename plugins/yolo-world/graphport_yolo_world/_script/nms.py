"""Upstream's tensors with NMS. Each is attached to a graph with final outputs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from graphport.graphs import GraphEditor, output_specs
from graphport.plugin import Conversion, RequestError, Tensors
from graphport_vision import DECODED_BOXES, DECODED_SCORES, Detector
from graphport_yolo_world._script.dense import require_form

PRE_TOPK = 1000
_MOST_PLUGIN_CANDIDATES = 4096
_DOMAIN = "TRT"


def attach_standard(graph: onnx.ModelProto, conversion: Conversion) -> onnx.ModelProto:
    require_form(conversion, "final")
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
    detector = require_form(conversion, "final")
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
