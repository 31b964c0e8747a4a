"""Converting a graph with MNN's converter."""

from __future__ import annotations

import json
import re
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx

from graphport.graphs import all_nodes, input_specs, output_specs
from graphport.plugin import (
    Artifact,
    GraphportError,
    Request,
    RequestError,
    run_program,
    scratch_folder,
)
from graphport_mnn._int8 import with_scales
from graphport_mnn._runner import model_file

# The converter itself. MNN's mnnconvert command wraps it, runs pip, and reports to a server.
_CONVERTER = "import sys, _tools; _tools.mnnconvert(sys.argv)"
_LACKING = re.compile(r"These Op Not Support: (.*)")
_ELSEWHERE = "Choose another backend, or change that part of the network."


def compile_graph(artifact: Artifact, request: Request) -> dict[str, Any]:
    graph = onnx.load(artifact.model)
    inputs, outputs = input_specs(graph), output_specs(graph)
    for node in all_nodes(graph):
        if node.op_type in ("Less", "LessOrEqual"):  # MNN 3.6.1 gets two negative floats wrong
            node.op_type = node.op_type.replace("Less", "Greater")
            node.input.reverse()
    flags = ["--fp16"] if artifact.precision == "fp16" else []
    with scratch_folder() as scratch:
        if artifact.precision == "int8":
            graph, scales = with_scales(graph)
            (scratch / "scales.json").write_text(json.dumps(scales), "utf-8")
            flags += ["--compressionParamsFile", "scales.json"]
        onnx.save(graph, scratch / "net.onnx")
        _convert(scratch, flags)
        shutil.move(scratch / "net.mnn", model_file(artifact))
    return {
        "inputs": [spec.name for spec in inputs],
        "outputs": {spec.name: spec.dtype for spec in outputs},
    }


def _convert(folder: Path, flags: Sequence[str]) -> None:
    files = ("-f", "ONNX", "--modelFile", "net.onnx", "--MNNModel", "net.mnn")
    # Its default replaces an exact GELU by an approximation.
    command = [sys.executable, "-c", _CONVERTER, *files, "--useGeluApproximation", "0", *flags]
    with (folder / "log").open("wb") as stream:
        status = run_program(command, folder, stream)
    log = (folder / "log").read_text("utf-8", "replace")
    if lacking := _LACKING.search(log):
        names = ", ".join(sorted(re.findall(r"ONNX::(\w+)", lacking[1])))
        raise RequestError(f"MNN has no layer for these operators: {names}.", _ELSEWHERE)
    if status or not (folder / "net.mnn").exists():
        last = log.strip().rpartition("\n")[2][:300]
        cause = f"MNN's converter failed with status {status}. Its last line is: {last}"
        raise GraphportError(cause, _ELSEWHERE)
