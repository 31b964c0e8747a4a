"""Instance masks as standard ONNX operators."""

from __future__ import annotations

import numpy as np
import onnx
import onnx_ir as ir

from graphport.graphs import GraphEditor, output_specs
from graphport.plugin import Conversion, TensorSpec
from graphport_vision._detection.description import Detector, MaskDecoding
from graphport_vision._detection.masks import ALIGNED_FACTORS, layer_slices
from graphport_vision._names import (
    INPUT,
    KEPT_MASKS,
    MASK_COEFFICIENTS,
    MASKS,
    NORMALISED,
    PROTOTYPES,
)


def attach_masks(graph: onnx.ModelProto, conversion: Conversion) -> onnx.ModelProto:
    """After NMS: a mask for each detection, in place of what the masks are made of."""
    detector = Detector.within(conversion.plan.description)
    rule = detector.decoding.masks
    assert rule
    specs = {spec.name: spec for spec in output_specs(graph)}
    editor = GraphEditor(graph, "masks")
    if rule.coefficients:
        del specs[MASK_COEFFICIENTS]
        sides, masks = specs.pop(PROTOTYPES).shape[2:], _from_coefficients(editor, rule)
    else:
        sides = specs.pop(KEPT_MASKS).shape[2:]
        masks = editor.slice(editor[KEPT_MASKS], 1, 0, detector.selection.max_detections)
    if rule.full_size:
        images = editor[NORMALISED if detector.embed_preprocess else INPUT]
        sides, masks = conversion.plan.inputs[0].shape[2:], _enlarged(editor, masks, images, rule)
    found = editor.op("Greater", editor.cast(editor["labels"], "float32"), -0.5)
    masks = editor.op(
        "Mul", masks, editor.op("Reshape", editor.cast(found, "float32"), [0, 0, 1, 1])
    )
    shape = specs["labels"].shape + sides
    spec = TensorSpec(name=MASKS, dtype="float32", shape=shape, meaning=_meaning(rule))
    editor.set_outputs([*((editor[name], each) for name, each in specs.items()), (masks, spec)])
    return editor.finish()


def _meaning(rule: MaskDecoding) -> str:
    values = "logits" if rule.as_logits and not rule.full_size else "from 0 to 1"
    if rule.kind == "box":
        return f"{values}, over the detection's box"
    cropped = "; only what lies inside the box counts" * rule.kind.startswith("cropped")
    return f"{values}, over the whole input{cropped}"


def _from_coefficients(editor: GraphEditor, rule: MaskDecoding) -> ir.Value:
    coefficients = editor[MASK_COEFFICIENTS]
    planes = editor.op("Reshape", editor[PROTOTYPES], [0, 0, -1])
    if rule.layers:
        planes = editor.along("Unsqueeze", planes, [1])
        for depth, (width, *parts) in enumerate(layer_slices(rule)):
            weights, biases = (
                editor.op(
                    "Reshape", editor.slice(coefficients, 2, s.start, s.stop), [0, 0, width, -1]
                )
                for s in parts
            )
            planes = editor.op("Relu", planes) if depth else planes
            planes = editor.op("Add", editor.op("MatMul", weights, planes), biases)
    else:
        planes = editor.op("MatMul", coefficients, planes)
    grid = editor.slice(editor.op("Shape", editor[PROTOTYPES]), 0, 2, 4)
    rows = editor.slice(editor.op("Shape", coefficients), 0, 0, 2)
    logits = editor.op("Reshape", planes, editor.op("Concat", rows, grid, axis=0))
    return logits if rule.as_logits else editor.op("Sigmoid", logits)


def _enlarged(
    editor: GraphEditor, masks: ir.Value, images: ir.Value, rule: MaskDecoding
) -> ir.Value:
    """Probabilities for each pixel of the input."""
    unused = np.zeros(0, np.float32) if editor.opset < 13 else None  # optional from 13
    size = editor.slice(editor.op("Shape", images), 0, 2, 4)

    def aligned(planes: ir.Value, factor: int) -> ir.Value:
        mode = {"mode": "linear", "coordinate_transformation_mode": "asymmetric"}
        wide = editor.op("Resize", planes, unused, [1.0, 1.0, factor, factor], **mode)
        shift = factor // 2
        moved = editor.op("Pad", wide, [0, 0, shift, shift, 0, 0, 0, 0], mode="edge")
        return editor.op("Slice", moved, [0, 0], [-shift, -shift], [2, 3])

    if rule.kind == "aligned":
        first, second = ALIGNED_FACTORS
        masks = aligned(editor.op("Sigmoid", aligned(masks, first)), second)
        return editor.op("Slice", masks, [0, 0], size, [2, 3])
    shape = editor.op("Concat", editor.slice(editor.op("Shape", masks), 0, 0, 2), size, axis=0)
    masks = editor.op("Resize", masks, unused, unused, shape, mode="linear")
    return editor.op("Sigmoid", masks) if rule.as_logits else masks
