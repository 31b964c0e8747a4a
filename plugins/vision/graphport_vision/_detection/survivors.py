"""Selecting before decoding: a level's maps at the cells that can pass the threshold.

Where a map comes from a plain convolution, that is computed at those cells alone.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from graphport.graphs import GraphEditor
from graphport_vision._detection.description import Decoding, Level
from graphport_vision._graph_constants import constant_of
from graphport_vision._image_model import Array

# Sigmoid is computed twice, and the two may round differently.
_MARGIN = 1e-5
_END = 2**31 - 1
#: They only round to the network's precision, which the few cells can do without.
_ROUNDING = ("QuantizeLinear", "DequantizeLinear", "Cast", "Identity")
_POINTWISE = ("Add", "Sub", "Mul", "Div", "Relu", "Exp")


class Survivors:
    """The cells at which any image of the batch has a class score over the threshold."""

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
