"""Writing a graph as a .tflite file.

Google's converter starts from PyTorch, takes no Q/DQ that leaves layers in float, and pins
libraries that other backends need. So the file is written here, with LiteRT's own schema.
"""

from __future__ import annotations

from typing import Any

from graphport.plugin import Artifact, Request, TensorMap
from graphport_litert._flatbuffer import ModelWriter
from graphport_litert._lowering import CHANNELS_LAST, RUNTIME, Lowering
from graphport_litert._operators import OPERATORS
from graphport_litert._runner import model_file
from graphport_onnx.fixed import FixedGraph


def compile_graph(artifact: Artifact, request: Request) -> dict[str, Any]:
    graph = FixedGraph(artifact.model)
    graph.require(RUNTIME, OPERATORS)
    writer = ModelWriter(half=artifact.precision == "fp16")
    lowering = Lowering(graph, writer)
    # Maps get LiteRT's layout. Pixels that are bytes have it already.
    maps = [s.name for s in graph.inputs if len(s.shape) == 4 and s.dtype == "float32"]
    maps += [spec.name for spec in graph.outputs if len(spec.shape) == 4]
    inputs = {spec.name: lowering.add_input(spec.name, spec.name in maps) for spec in graph.inputs}
    for node in graph.nodes:
        OPERATORS[node.op](lowering, node)
    outputs = {spec.name: lowering.read(spec.name, spec.name in maps) for spec in graph.outputs}
    model_file(artifact).write_bytes(writer.finish(inputs, outputs))
    return {"inputs": list(inputs), "outputs": list(outputs), "channels_last": maps}


def map_tensors(artifact: Artifact) -> list[TensorMap]:
    built = artifact.built
    orders = dict.fromkeys(built["channels_last"], CHANNELS_LAST)
    return [
        TensorMap(name=name, backend_name=name, permutation=orders.get(name, ()))
        for name in (*built["inputs"], *built["outputs"])
    ]
