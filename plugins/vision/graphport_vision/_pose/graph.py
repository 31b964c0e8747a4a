"""A top-down model's keypoints inside the graph."""

from __future__ import annotations

import onnx

from graphport.graphs import GraphEditor, output_specs
from graphport.plugin import Conversion, TensorSpec
from graphport_vision._graph_ops import GraphOps, Symbol
from graphport_vision._pose.decode import decode
from graphport_vision._pose.description import KEYPOINT_SCORES, KEYPOINTS, TopDownPose


def attach_keypoints(graph: onnx.ModelProto, conversion: Conversion) -> onnx.ModelProto:
    codec = TopDownPose.model_validate(conversion.plan.description).codec
    editor = GraphEditor(graph, "keypoints")
    maps = {name: Symbol(editor, editor[name]) for name in codec.maps}
    batch, count, *grid = output_specs(graph)[0].shape
    decoded = decode(GraphPeaks(editor), maps, codec, list(map(int, grid)))
    outputs = (
        (KEYPOINTS, (batch, count, 2), "x, y in the input's pixels, for each line of labels.txt"),
        (KEYPOINT_SCORES, (batch, count), "from the height of each keypoint's peak"),
    )
    editor.set_outputs(
        [
            (decoded[name].value, TensorSpec(name=name, dtype="float32", shape=shape, meaning=text))
            for name, shape, text in outputs
        ]
    )
    return editor.finish()


class GraphPeaks(GraphOps):
    """For arrays [B, K, N], and planes [B, K, H, W]."""

    def place_of_largest(self, array: Symbol) -> Symbol:
        places = array.op("ArgMax", axis=2, keepdims=1)
        return Symbol(array.editor, array.editor.cast(places.value, "float32"))

    def take(self, array: Symbol, places: Symbol) -> Symbol:
        return array.op("GatherElements", array.editor.cast(places.value, "int64"), axis=2)

    def turned(self, planes: Symbol) -> Symbol:
        return planes.op("Transpose", perm=[0, 1, 3, 2])

    def log(self, array: Symbol) -> Symbol:
        return array.op("Log")
