"""Letting a tool rewrite a graph's outline, and giving the result its weights again."""

from __future__ import annotations

import onnx

from graphport.graphs import all_tensors
from graphport_onnx._runtime import reads


def is_complete(light: onnx.ModelProto) -> bool:
    """It is not if a large graph has weights inside its nodes, which cannot become inputs."""
    return not any(tensor.external_data for tensor in all_tensors(light))


def put_weights_back(light: onnx.GraphProto, graph: onnx.GraphProto) -> None:
    present = {tensor.name for tensor in light.initializer}
    given = {value.name for value in light.input} - present
    used = {name for node in light.node for name in reads(node)}
    used |= {value.name for value in light.output}
    weights = {tensor.name: tensor for tensor in graph.initializer if tensor.name in given}
    inputs = [value for value in light.input if value.name not in weights]
    light.ClearField("input")
    light.input.extend(inputs)
    for name, tensor in weights.items():
        if name in used:
            light.initializer.add().CopyFrom(tensor)
