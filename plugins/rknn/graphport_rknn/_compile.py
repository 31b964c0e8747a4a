"""Building an .rknn file."""

from __future__ import annotations

from typing import Any

import onnx

from graphport.graphs import input_specs, interface_of, output_specs
from graphport.plugin import Artifact, Request, note
from graphport_onnx.fixed import with_float_inputs
from graphport_rknn._options import RknnOptions
from graphport_rknn._runner import model_file
from graphport_rknn._toolkit import built


def compile_graph(artifact: Artifact, request: Request) -> dict[str, Any]:
    options = request.read(RknnOptions)
    if "rknn_chip" not in {*request.given, *request.inherited}:
        note(f"The file is for the {options.rknn_chip}. For another chip, give --rknn-chip.")
    graph = with_float_inputs(artifact.model)
    settings = {"target_platform": options.rknn_chip, "optimization_level": options.rknn_optimize}
    settings |= _normalisation(graph) if options.rknn_pixels else {}
    with built(artifact.model, settings, request, model_file(artifact)):
        return {
            "settings": settings,
            "inputs": [spec.name for spec in input_specs(graph)],
            "outputs": {spec.name: [spec.dtype, spec.shape] for spec in output_specs(graph)},
        }


def _normalisation(graph: onnx.ModelProto) -> dict[str, Any]:
    """Of a model whose one input is a normalised image."""
    description = interface.description if (interface := interface_of(graph)) else {}
    first, *others = input_specs(graph)
    if others or "preprocess" not in description or description["embed_preprocess"]:
        return {}
    rule, channels = description["preprocess"], int(first.shape[1])
    return {"mean_values": [rule["mean"][:channels]], "std_values": [rule["std"][:channels]]}
