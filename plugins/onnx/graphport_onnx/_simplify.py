"""Simplification with onnxsim."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import onnx

from graphport.graphs import declare, example_feeds, input_specs, opset_of, output_specs
from graphport.plugin import Conversion, GraphportError, brief, note
from graphport_onnx._options import SimplifyOptions
from graphport_onnx._runtime import SourceRunner, import_runtime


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


@contextmanager
def _unfolded_nodes() -> Iterator[list[bytes]]:
    """Takes from standard error the line that onnxsim prints for each node that it cannot fold."""
    lines: list[bytes] = []
    with tempfile.TemporaryFile() as printed:
        sys.stderr.flush()
        kept = os.dup(2)
        os.dup2(printed.fileno(), 2)
        try:
            yield lines
        finally:
            os.dup2(kept, 2)
            os.close(kept)
            printed.seek(0)
            for line in printed:
                lines.append(line) if b"WARNING: failed to run" in line else os.write(2, line)


def _runs(graph: onnx.ModelProto, conversion: Conversion) -> bool:
    try:
        SourceRunner(graph)(example_feeds(conversion.plan))
    except Exception:
        return False
    return True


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
        with _unfolded_nodes() as unfolded:
            simplified: onnx.ModelProto = onnxsim.simplify(graph)[0]
        # Where it gives up on a table of shapes, it can also read the wrong entry of that table.
        if unfolded and not _runs(simplified, conversion):
            note("onnxsim's constant folding breaks this network, and is left out.")
            simplified = onnxsim.simplify(graph, skip_constant_folding=True)[0]
    except Exception as error:
        raise GraphportError(f"onnxsim failed. {brief(error)}", "Try --no-simplify.") from error
    declare(simplified, specs)  # shape inference renames the varying axes of outputs
    return simplified
