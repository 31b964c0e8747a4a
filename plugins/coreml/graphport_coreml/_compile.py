"""Converting a graph with coremltools, which starts from a PyTorch program."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from graphport.plugin import Artifact, Request, TensorSpec
from graphport_coreml._library import import_tools
from graphport_coreml._options import CoreMlOptions
from graphport_coreml._runner import package
from graphport_onnx.fixed import FixedGraph
from graphport_onnx_to_torch.program import converting, export_batched, export_program

_RUNTIME = "Core ML"


def compile_graph(artifact: Artifact, request: Request) -> dict[str, Any]:
    tools, batch = import_tools(), next(iter(artifact.axes.values()), None)
    graph = FixedGraph(artifact.model, dict.fromkeys(artifact.axes, 2))
    names = _identifiers(spec.name for spec in (*graph.inputs, *graph.outputs))
    sizes = batch and tools.RangeDim(batch.extent.low, batch.extent.high)

    def typed(spec: TensorSpec, is_input: bool) -> Any:
        shape: list[Any] = list(spec.shape)
        if sizes:
            shape[0] = sizes
        return tools.TensorType(names[spec.name], shape if is_input else None, _dtype(spec))

    with converting(_RUNTIME):
        program = (
            export_batched(artifact, _RUNTIME, floats=True)
            if batch
            else export_program(graph, _RUNTIME, floats=True)
        )
        model = tools.convert(
            program.run_decompositions({}),
            inputs=[typed(spec, True) for spec in graph.inputs],
            outputs=[typed(spec, False) for spec in graph.outputs],
            minimum_deployment_target=tools.target[request.read(CoreMlOptions).coreml_target],
            # Which adds no casts. An FP16 graph has its own, and they have kept the budget.
            compute_precision=tools.precision.FLOAT32,
            skip_model_load=True,
        )
        model.save(str(package(artifact)))
    return {
        "names": names,
        "inputs": {names[spec.name]: np.dtype(_dtype(spec)).name for spec in graph.inputs},
        "outputs": {names[spec.name]: spec.dtype for spec in graph.outputs},
    }


def _dtype(spec: TensorSpec) -> Any:
    return np.int32 if spec.dtype.startswith("int") else np.float32


def _identifiers(names: Iterable[str]) -> dict[str, str]:
    """Xcode makes a property of each name."""
    own: dict[str, str] = {}
    for name in names:
        plain = re.sub(r"\W", "_", name, flags=re.ASCII)
        plain = plain if plain[:1].isalpha() else f"tensor_{plain}"
        while plain in own.values():
            plain += "_"
        own[name] = plain
    return own
