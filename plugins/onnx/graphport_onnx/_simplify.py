"""Simplification with onnxsim."""

from __future__ import annotations

import sys
from typing import Any

import onnx

from graphport.graphs import declare, input_specs, opset_of, output_specs
from graphport.plugin import Conversion, GraphportError, brief
from graphport_onnx._options import SimplifyOptions
from graphport_onnx._runtime import import_runtime


def import_onnxsim() -> Any:
    import_runtime()  # onnxsim would start it with telemetry on
    # Its bridge to PPQ imports torch if it can, which takes seconds and is of no use here.
    modules: dict[str, Any] = sys.modules
    hidden = "torch" not in modules and "onnxsim" not in modules
    if hidden:
        modules["torch"] = None
    try:
        import onnxsim
    finally:
        if hidden:
            del modules["torch"]
    return onnxsim


def simplify(graph: onnx.ModelProto, conversion: Conversion) -> onnx.ModelProto:
    # With no reference, nothing would show a fault of onnxsim's.
    if not conversion.request.read(SimplifyOptions).simplify or conversion.model.reference is None:
        return graph
    if (bundle := conversion.model.bundle) and "pass: simplify" in bundle.manifest.steps:
        stored = conversion.model.network
        if (input_specs(stored), opset_of(stored)) == (input_specs(graph), opset_of(graph)):
            return graph  # nothing has been narrowed since
    onnxsim = import_onnxsim()
    specs = (*input_specs(graph), *output_specs(graph))
    try:
        # No shapes are passed, since onnxsim would write them into the graph. Its own check is
        # left off too: ours follows, on real inputs.
        simplified: onnx.ModelProto = onnxsim.simplify(graph)[0]
    except Exception as error:
        raise GraphportError(f"onnxsim failed. {brief(error)}", "Try --no-simplify.") from error
    declare(simplified, specs)  # shape inference renames the varying axes of outputs
    return simplified
