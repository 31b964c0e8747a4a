"""Lowering a graph to XNNPACK. What that lacks runs on ExecuTorch's portable kernels."""

from __future__ import annotations

from typing import Any

from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower

from graphport.plugin import Artifact, Request
from graphport_executorch._runner import model_file
from graphport_onnx.fixed import FixedGraph
from graphport_onnx_to_torch.program import converting, export_program

_RUNTIME = "ExecuTorch"


def compile_graph(artifact: Artifact, request: Request) -> dict[str, Any]:
    graph = FixedGraph(artifact.model)
    with converting(_RUNTIME):
        program = export_program(graph, _RUNTIME)
        lowered = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
        finished = lowered.to_executorch()
    model_file(artifact).write_bytes(finished.buffer)
    (plan,) = finished.executorch_program.execution_plan
    return {
        "inputs": [spec.name for spec in graph.inputs],
        "outputs": [spec.name for spec in graph.outputs],
        "portable_operators": sorted({f"{each.name}.{each.overload}" for each in plan.operators}),
    }
