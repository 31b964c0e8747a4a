"""Compiling a graph into a context for the NPU."""

from __future__ import annotations

import shutil
from functools import partial
from pathlib import Path
from typing import Any

import onnx

from graphport.plugin import (
    Artifact,
    GraphportError,
    Request,
    brief,
    note,
    run_isolated,
    scratch_folder,
)
from graphport_onnx.fixed import unsupported, with_float_inputs
from graphport_qnn._library import availability, open_session
from graphport_qnn._options import QnnOptions
from graphport_qnn._runner import model_file

_ROUNDING = {"QuantizeLinear", "DequantizeLinear"}


def compile_graph(artifact: Artifact, request: Request) -> dict[str, Any]:
    soc = request.read(QnnOptions).qnn_soc
    if "qnn_soc" not in {*request.given, *request.inherited}:
        note("The file is for a Snapdragon 8 Gen 3. For another chip, give --qnn-soc.")
    if availability(request).emulated:
        note("The NPU is emulated here, which takes seconds for each input.")
    with scratch_folder() as scratch:
        graph = with_float_inputs(artifact.model)  # the NPU casts bytes wrongly
        onnx.save(graph, source := scratch / artifact.model.name)
        run_isolated(partial(_compile, source, context := scratch / "context.onnx", soc))
        nodes = onnx.load(context).graph.node
        if left := {node.op_type for node in nodes} - {"EPContext"}:
            raise unsupported(
                "QNN", f"these operators: {', '.join(sorted(left - _ROUNDING or left))}"
            )
        shutil.move(context, model_file(artifact))
    return {"soc_model": soc}


def _compile(source: Path, context: Path, soc: int) -> None:
    """What the NPU cannot take stays in the file as it is, where the caller finds it."""
    settings = {"enable": "1", "embed_mode": "1", "file_path": str(context)}
    try:
        entries = {f"ep.context_{key}": value for key, value in settings.items()}
        open_session(source, Request({"qnn_soc": soc}), entries)
    except Exception as error:  # its errors have no common base
        raise GraphportError(
            f"QNN cannot compile the graph for chip {soc}. {brief(error)}",
            "Check --qnn-soc, or choose another backend.",
        ) from error
    if not context.exists():  # the NPU has taken none of it
        shutil.copy(source, context)
