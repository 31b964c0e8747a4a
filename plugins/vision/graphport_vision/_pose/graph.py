"""A top-down model's keypoints inside the graph."""

from __future__ import annotations

import onnx

from graphport.graphs import GraphEditor, output_specs
from graphport.plugin import Conversion, TensorSpec
from graphport_vision._graph_ops import Symbol
from graphport_vision._pose.decode import decode
from graphport_vision._pose.description import KEYPOINT_SCORES, KEYPOINTS, TopDownPose
from graphport_vision._pose.ops import GraphPeaks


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
