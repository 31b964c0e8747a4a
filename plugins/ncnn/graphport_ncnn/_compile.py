"""Converting a graph with pnnx, which exits with 0 even when ncnn cannot load what it wrote."""

from __future__ import annotations

import re
import shutil
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import ncnn
import numpy as np
import onnx

from graphport.graphs import input_specs, output_specs
from graphport.plugin import (
    Artifact,
    GraphportError,
    Request,
    RequestError,
    TensorMap,
    run_isolated,
    run_program,
    scratch_folder,
)
from graphport_ncnn._library import find_pnnx
from graphport_ncnn._runner import NetRunner, files

#: A layer's parameter 31 switches features off, whatever a program's options say. These bits are
#: FP16 arithmetic, FP16 storage and BF16 storage. The first two are on by default on Arm.
_IN_FP32 = "31=7"
#: Only pnnx's example program says which axis of each blob it took for the batch.
_BATCH_INDEX = re.compile(r"\b((?:in|out)\d+)\.numpy\((?:\), )?batch_index=(\d+)")
_ELSEWHERE = "Choose another backend, or change that part of the network."


def compile_graph(artifact: Artifact, request: Request) -> dict[str, Any]:
    # Verification adds outputs whose shapes are not declared.
    graph = onnx.shape_inference.infer_shapes(onnx.load(artifact.model))
    inputs, outputs = input_specs(graph), output_specs(graph)
    _adapt(graph.graph)
    param, weights = files(artifact)
    with scratch_folder() as scratch:  # pnnx writes ten files beside its input
        onnx.save(graph, scratch / "net.onnx")
        _run_pnnx(scratch, fp16=artifact.precision == "fp16")
        magic, counts, *layers = (scratch / "net.ncnn.param").read_text("utf-8").splitlines()
        _require_known(layers)
        batch = dict(_BATCH_INDEX.findall((scratch / "net_ncnn.py").read_text("utf-8")))
        shutil.move(scratch / "net.ncnn.bin", weights)
    layers = [f"{layer} {_IN_FP32}" for layer in layers]
    param.write_text("\n".join([magic, counts, *layers, ""]), "utf-8", newline="\n")
    built = {
        f"{side}puts": [
            {
                "name": f"{side}{number}",
                "batch_index": int(batch[f"{side}{number}"]),
                "shape": list(spec.shape),
                "dtype": spec.dtype,
            }
            for number, spec in enumerate(specs)
        ]
        for side, specs in (("in", inputs), ("out", outputs))
    }
    try:
        run_isolated(partial(_try_once, Artifact(artifact.model, artifact.folder, built=built)))
    except GraphportError as error:
        cause = f"pnnx reported no error, but its model does not run. {error.cause}"
        raise GraphportError(cause, _ELSEWHERE) from error
    return built


def map_tensors(artifact: Artifact) -> list[TensorMap]:
    graph = onnx.load(artifact.model)
    specs = [*input_specs(graph), *output_specs(graph)]
    blobs = [*artifact.built["inputs"], *artifact.built["outputs"]]
    return [
        TensorMap(name=spec.name, backend_name=blob["name"])
        for spec, blob in zip(specs, blobs, strict=True)
    ]


def _adapt(graph: onnx.GraphProto) -> None:
    for value in graph.input:  # ncnn holds pixels as floats too
        if value.type.tensor_type.elem_type == onnx.TensorProto.UINT8:
            value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    outputs = {value.name for value in graph.output}
    for node in graph.node:  # pnnx crashes on an output that is a copy of another
        if node.op_type == "Identity" and outputs >= {*node.input, *node.output}:
            node.op_type = "Max"
            node.input.append(node.input[0])


def _run_pnnx(folder: Path, fp16: bool) -> None:
    log = folder / "log"
    with log.open("wb") as stream:
        status = run_program([str(find_pnnx()), "net.onnx", f"fp16={fp16:d}"], folder, stream)
    if status or not (folder / "net_ncnn.py").exists():
        last = log.read_text("utf-8", "replace").strip().rpartition("\n")[2][:300]
        cause = f"ncnn's converter, pnnx, failed with status {status}. Its last line is: {last}"
        raise GraphportError(cause, _ELSEWHERE)


def _require_known(layers: list[str]) -> None:
    """pnnx passes an operator on as it is if ncnn has no layer for it."""
    kinds = {layer.split()[0] for layer in layers}
    lacking = {kind for kind in kinds if ncnn.layer_to_index(kind) < 0}
    # Its expressions are mostly the constant arguments of those operators.
    if named := lacking - {"pnnx.Expression"} or lacking:
        raise RequestError(
            f"ncnn has no layer for these operators: {', '.join(sorted(named))}.", _ELSEWHERE
        )


def _try_once(artifact: Artifact) -> None:
    """A layer that gets the wrong shape can end the process, so this needs one of its own."""
    with closing(NetRunner(artifact, Request())) as runner:
        runner.run({blob["name"]: np.zeros(blob["shape"]) for blob in artifact.built["inputs"]})
