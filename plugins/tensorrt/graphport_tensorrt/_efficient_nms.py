"""TensorRT's EfficientNMS plugin, in the place of the standard NMS and all that follows it.

The model's rules for admitting candidates come before that operator, and so they stay.
"""

from __future__ import annotations

import numpy as np
import onnx
import onnx_ir as ir

from graphport.graphs import GraphEditor, output_specs
from graphport.plugin import Conversion, RequestError, note
from graphport_tensorrt._target import PLUGIN_DOMAIN
from graphport_vision import DECODED_BOXES, Detector

_PLUGIN = "EfficientNMS_TRT"
_OUTPUTS = ("num_dets", "boxes", "scores", "labels")
_LEAVE_OUT = "Use --no-efficient-nms: NMS is then made of standard operators."
#: Below a threshold of 0.007, the plugin sorts every score instead of those that pass.
_LEAST_THRESHOLD = 0.01
_RULES_IT_LACKS = {
    "across_classes": "NMS across classes",
    "max_per_class": "a limit for each class",
    "voting": "score voting",
    "soft": "soft NMS",
}


def attach(graph: onnx.ModelProto, conversion: Conversion) -> onnx.ModelProto:
    _refuse_unfit(graph, conversion)
    selection = Detector.model_validate(conversion.plan.description).selection
    specs = output_specs(graph)
    standard = next(n for n in reversed(graph.graph.node) if n.op_type == "NonMaxSuppression")
    editor = GraphEditor(graph, "efficient_nms")
    _, by_class, limit, _, threshold = (editor[name] for name in standard.input)
    for spec in specs:
        editor[spec.name].name = f"replaced/{spec.name}"

    # The graph decides what passes, since the plugin's threshold is fixed and is not strict. What
    # passes may score less than that, so it is lifted over it, and lowered again afterwards.
    lift = max(selection.score_threshold, _LEAST_THRESHOLD)
    scores = editor.op("Transpose", by_class, perm=[0, 2, 1])
    passing = editor.op("Greater", scores, threshold)
    scores = editor.op("Where", passing, editor.op("Add", scores, lift), -1.0)
    boxes = editor[DECODED_BOXES]
    offset = np.array([[[0, 0, 1, 1]]], np.float32) * selection.extent_offset
    count, boxes, scores, labels = outputs = editor.multi_op(
        _PLUGIN,
        len(_OUTPUTS),
        editor.op("Add", boxes, offset) if offset.any() else boxes,
        scores,
        plugin_version="1",
        plugin_namespace="",
        score_threshold=lift,
        iou_threshold=selection.iou_threshold,
        max_output_boxes=selection.max_detections,
        background_class=-1,
        score_activation=0,
        box_coding=0,
    )
    for value, spec in zip(outputs, specs, strict=True):
        value.dtype, value.shape = (
            ir.DataType.from_numpy(np.dtype(spec.dtype)),
            ir.Shape(spec.shape),
        )

    # It leaves the rows past its count undefined.
    places = np.arange(selection.max_detections, dtype=np.int32)[None]
    found = editor.op(
        "And",
        editor.op(
            "Less",
            places,
            editor.op("Min", count, editor.cast(editor.op("Reshape", limit, [1, 1]), "int32")),
        ),
        editor.op("Greater", scores, -0.5),
    )
    boxes = editor.op("Sub", boxes, offset) if offset.any() else boxes
    blanked = (
        editor.cast(editor.along("ReduceSum", editor.cast(found, "float32"), [1]), "int32"),
        editor.op("Where", editor.along("Unsqueeze", found, [2]), boxes, 0.0),
        editor.op("Where", found, editor.op("Sub", scores, lift), 0.0),
        editor.op("Where", found, labels, editor.constant(-1, "int32")),
    )
    editor.set_outputs(list(zip(blanked, specs, strict=True)))
    finished = editor.finish()
    next(node for node in finished.graph.node if node.op_type == _PLUGIN).domain = PLUGIN_DOMAIN
    finished.opset_import.add(domain=PLUGIN_DOMAIN, version=1)
    note(
        f"{_PLUGIN} measures a box with crossed corners as if they were in order, where the "
        "source lets it overlap nothing. The ONNX file now loads in TensorRT only."
    )
    return finished


def _refuse_unfit(graph: onnx.ModelProto, conversion: Conversion) -> None:
    description = conversion.plan.description
    if PLUGIN_DOMAIN not in conversion.capabilities.custom_domains:
        raise RequestError(
            f"{_PLUGIN} is a plugin of the standard TensorRT. TensorRT-RTX and other backends "
            "do not have it.",
            _LEAVE_OUT,
        )
    if conversion.model.task != "detection" or description["outputs"] != "final":
        raise RequestError(
            "--efficient-nms is for a detector with final outputs.", "Use --no-efficient-nms."
        )
    detector = Detector.model_validate(description)
    for field, rule in _RULES_IT_LACKS.items():
        if getattr(detector.selection, field):
            raise RequestError(f"{_PLUGIN} cannot do {rule}, which this model has.", _LEAVE_OUT)
    if detector.decoding.has_builtin_nms or detector.selection.iou_threshold == 1:
        raise RequestError(f"This model does not end with NMS, for {_PLUGIN} to do.", _LEAVE_OUT)
    if detector.selection.form != "standard":
        raise RequestError(f"{_PLUGIN} and --nms plain exclude each other.", "Use --nms standard.")
    if others := [spec.name for spec in output_specs(graph) if spec.name not in _OUTPUTS]:
        raise RequestError(
            f"{_PLUGIN} does not tell which candidates it kept, so it cannot give {others[0]}.",
            _LEAVE_OUT,
        )
    if not detector.selection.iou_threshold:
        raise RequestError(f"{_PLUGIN} needs an IoU threshold above 0.", _LEAVE_OUT)
