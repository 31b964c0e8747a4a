"""Decoding, and instance masks, as standard ONNX operators."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from graphport.graphs import GraphEditor, output_specs
from graphport.plugin import Conversion, TensorSpec
from graphport_vision._description import Array
from graphport_vision._detection.decode import decode, decoded_shapes
from graphport_vision._detection.description import Decoding, Detector, Level, MaskDecoding
from graphport_vision._detection.masks import ALIGNED_FACTORS
from graphport_vision._detection.nms import strict_threshold
from graphport_vision._graph_ops import GraphOps, Symbol, constant_of
from graphport_vision._names import (
    INPUT,
    KEPT_MASKS,
    MASK_COEFFICIENTS,
    MASKS,
    NORMALISED,
    PROTOTYPES,
    ROW_SCORES,
    SCORE_THRESHOLD,
    SURVIVING,
)

_MEANINGS = {
    "boxes": "x1, y1, x2, y2 in the input's pixels",
    "scores": "for each class of labels.txt, from 0 to 1",
    "keypoints": "x, y in the input's pixels",
    "keypoint_scores": "the chance that each keypoint is visible",
    "factors": "objectness or centredness, by which the scores have been multiplied",
    MASK_COEFFICIENTS: "the sigmoid of these times the prototypes is a mask",
}
_ROTATED = "centre x, centre y, width, height in the input's pixels, and radians clockwise"

# Sigmoid is computed twice, and the two may round differently.
_MARGIN = 1e-5
_END = 2**31 - 1
#: They only round to the network's precision, which the few cells can do without.
_ROUNDING = ("QuantizeLinear", "DequantizeLinear", "Cast", "Identity")
_POINTWISE = ("Add", "Sub", "Mul", "Div", "Relu", "Exp")


def attach_decoding(graph: onnx.ModelProto, conversion: Conversion) -> onnx.ModelProto:
    detector = Detector.within(conversion.plan.description)
    decoding = detector.decoding
    editor = GraphEditor(graph, "decode")
    ops = GraphOps(editor)
    maps = {name: Symbol(editor, editor[name]) for name in decoding.maps}
    batch, _, height, width = conversion.plan.inputs[0].shape

    corner: Any = None
    if isinstance(height, int) and isinstance(width, int):
        corner = np.array([width, height] * 2, np.float32)
    elif decoding.clip_margin is not None:
        shape = editor.op("Shape", editor[NORMALISED if detector.embed_preprocess else INPUT])
        corner = Symbol(editor, editor.cast(editor.op("Gather", shape, [3, 2, 3, 2]), "float32"))
    cells = _keep_survivors(editor, maps, detector) if detector.selection.first else ()
    decoded = decode(ops, maps, decoding, corner, cells)

    specs = {spec.name: spec for spec in output_specs(graph)}
    rows = (batch, _candidate_count(detector, specs))
    if decoding.rows:  # verification reads the network's tensors under their own names
        decoded = {name: each.op("Identity") for name, each in decoded.items()}
    outputs = [
        (
            decoded[name].value,
            TensorSpec(name=name, dtype="float32", shape=rows + tail, meaning=_MEANINGS[name]),
        )
        for name, tail in decoded_shapes(decoding).items()
    ]
    if decoding.rotation:
        outputs[0] = outputs[0][0], outputs[0][1].model_copy(update={"meaning": _ROTATED})
    passed_on: tuple[str, ...] = (PROTOTYPES,) if PROTOTYPES in decoding.maps else ()
    if decoding.rows:
        passed_on += (*decoding.rows.after_nms, *decoding.rows.carried)
    outputs += [(editor[name], specs[name]) for name in passed_on]
    editor.set_outputs(outputs)
    return editor.finish()


def _candidate_count(detector: Detector, maps: Mapping[str, TensorSpec]) -> int | str:
    decoding = detector.decoding
    counts = [(len(level.priors), *maps[level.scores].shape[2:]) for level in decoding.levels]
    counts = counts or [maps[ROW_SCORES].shape[1:2]]
    fixed = all(isinstance(length, int) for lengths in counts for length in lengths)
    if not fixed or detector.selection.first:
        return "candidates"
    return sum(math.prod(map(int, lengths)) for lengths in counts)


def _keep_survivors(editor: GraphEditor, maps: dict[str, Symbol], detector: Detector) -> list[Any]:
    """Narrow the maps to the cells that can pass, and give each level's (x, y) of those."""
    ops, cells = GraphOps(editor), []
    threshold = editor.constant(strict_threshold(detector.selection), name=SCORE_THRESHOLD)
    for level in detector.decoding.levels:
        survivors = Survivors(editor, detector.decoding, level, threshold)
        every = ops.cells(ops.grid(maps[level.scores]))
        table = every.value if isinstance(every, Symbol) else every
        cells.append(Symbol(editor, editor.op("Gather", table, survivors.cells, axis=0)))
        scores = survivors.gathered(maps[level.scores].value)
        scores.name = SURVIVING + level.scores
        maps[level.scores] = Symbol(editor, scores)
        for name in level.maps[1:]:
            maps[name] = Symbol(editor, survivors.computed(maps[name].value))
    return cells


class Survivors:
    """The cells at which any image of the batch has a class score over the threshold.

    Where a map comes from a plain convolution, that is computed at those cells alone.
    """

    def __init__(
        self, editor: GraphEditor, decoding: Decoding, level: Level, threshold: ir.Value
    ) -> None:
        self._editor = editor
        self._scores = editor[level.scores]
        self._patches: dict[tuple[ir.Value, int], ir.Value] = {}
        best = editor.along("ReduceMax", self._flat(self._scores), [0, 1], keepdims=0)
        best = editor.op("Sigmoid", best) if decoding.activation == "sigmoid" else best
        passes = editor.op("Greater", best, editor.op("Sub", threshold, _MARGIN))
        # The first cell always stays, so that no tensor is empty.
        others = editor.slice(editor.cast(passes, "float32"), 0, 1, _END)
        places = editor.op("NonZero", editor.op("Concat", [1.0], others, axis=0))
        #: [K]: their places in the flattened map, in order.
        self.cells = editor.op("Reshape", places, [-1])

    def gathered(self, feature_map: ir.Value) -> ir.Value:
        """[B, C, H, W] becomes [B, C, K, 1]."""
        taken = self._editor.op("Gather", self._flat(feature_map), self.cells, axis=2)
        return self._editor.along("Unsqueeze", taken, [3])

    def computed(self, feature_map: ir.Value) -> ir.Value:
        """The same values, without the dense map where that can be done."""
        value, tail = feature_map, []
        while (node := value.producer()) and node.op_type in (*_ROUNDING, *_POINTWISE):
            if node.op_type in _POINTWISE:
                operands = [constant_of(each) for each in node.inputs[1:]]
                if not all(map(_same_at_each_cell, operands)):
                    return self.gathered(feature_map)
                tail.append((node.op_type, operands))
            assert node.inputs[0]
            value = node.inputs[0]
        result = None if node is None else self._convolved(node)
        if result is None:
            return self.gathered(feature_map)
        for operator, operands in reversed(tail):
            result = self._editor.op(operator, result, *operands)
        return result

    def _convolved(self, node: ir.Node) -> ir.Value | None:
        if node.op_type != "Conv":
            return None
        features, *parameters = filter(None, node.inputs)
        weights, *bias = map(constant_of, parameters)
        if weights is None or any(each is None for each in bias):
            return None
        side = weights.shape[2]
        plain: dict[str, Any] = {
            "group": 1,
            "strides": (1, 1),
            "dilations": (1, 1),
            "auto_pad": "NOTSET",
            "kernel_shape": (side, side),
            "pads": (side // 2,) * 4,
        }
        given = {"pads": (0,) * 4} | {name: each.value for name, each in node.attributes.items()}
        given = {k: tuple(v) if isinstance(v, list) else v for k, v in given.items()}
        if weights.shape[2:] != (side, side) or side % 2 == 0 or plain | given != plain:
            return None
        editor = self._editor
        if (features, side) not in self._patches:
            self._patches[features, side] = self._patches_of(features, side, weights.shape[1])
        matrix = np.ascontiguousarray(weights.transpose(2, 3, 1, 0).reshape(-1, len(weights)))
        rows = editor.op("MatMul", self._patches[features, side], matrix)
        rows = editor.op("Add", rows, *bias) if bias else rows
        return editor.along("Unsqueeze", editor.op("Transpose", rows, perm=[0, 2, 1]), [3])

    def _patches_of(self, features: ir.Value, side: int, channels: int) -> ir.Value:
        """[B, K, side x side x C], with zeros outside the map."""
        editor = self._editor
        pixels = editor.op("Transpose", features, perm=[0, 2, 3, 1])
        pixels = editor.op("Reshape", pixels, [0, -1, channels])
        if side == 1:
            return editor.cast(editor.op("Gather", pixels, self.cells, axis=1), "float32")
        # In floats, which hold these numbers exactly and which every runtime can clip.
        height, width = (editor.cast(editor.length(self._scores, n), "float32") for n in (2, 3))
        cells = editor.op("Reshape", editor.cast(self.cells, "float32"), [-1, 1])
        row = editor.op("Floor", editor.op("Div", editor.op("Add", cells, 0.5), width))
        column = editor.op("Sub", cells, editor.op("Mul", row, width))
        downs, rights = np.indices((side, side), np.float32).reshape(2, -1) - side // 2

        def moved(start: ir.Value, steps: Array, length: ir.Value) -> tuple[ir.Value, ir.Value]:
            """The places, kept inside the map, and 1 for those that were."""
            wanted = editor.op("Add", start, steps)
            kept = editor.op("Min", editor.op("Max", wanted, 0.0), editor.op("Sub", length, 1.0))
            return kept, editor.cast(editor.op("Equal", wanted, kept), "float32")

        (y, inside_y), (x, inside_x) = moved(row, downs, height), moved(column, rights, width)
        places = editor.cast(editor.op("Add", editor.op("Mul", y, width), x), "int32")
        patches = editor.cast(editor.op("Gather", pixels, places, axis=1), "float32")
        inside = editor.along("Unsqueeze", editor.op("Mul", inside_y, inside_x), [2])
        return editor.op("Reshape", editor.op("Mul", patches, inside), [0, 0, side**2 * channels])

    def _flat(self, feature_map: ir.Value) -> ir.Value:
        return self._editor.op("Reshape", feature_map, [0, 0, -1])


def _same_at_each_cell(operand: Array | None) -> bool:
    return operand is not None and all(length == 1 for length in operand.shape[-2:])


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
    if rule.spans_box:
        return f"{values}, over the detection's box"
    cropped = "; only what lies inside the box counts" * rule.kind.startswith("cropped")
    return f"{values}, over the whole input{cropped}"


def _from_coefficients(editor: GraphEditor, rule: MaskDecoding) -> ir.Value:
    coefficients = editor[MASK_COEFFICIENTS]
    planes = editor.op("Reshape", editor[PROTOTYPES], [0, 0, -1])
    if rule.layers:
        planes = editor.along("Unsqueeze", planes, [1])
        for depth, (width, *parts) in enumerate(rule.layer_slices):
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
