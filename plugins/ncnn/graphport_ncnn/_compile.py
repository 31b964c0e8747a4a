"""Converting a graph with pnnx, which exits with 0 even when ncnn cannot load what it wrote."""

from __future__ import annotations

import re
from collections.abc import Mapping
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
    TensorSpec,
    run_isolated,
    run_program,
    scratch_folder,
)
from graphport_ncnn._adapt import adapted
from graphport_ncnn._int8 import quantize
from graphport_ncnn._library import find_pnnx
from graphport_ncnn._options import NcnnOptions
from graphport_ncnn._runner import NetRunner, files
from graphport_onnx.dequantizing import without_rounding
from graphport_onnx.fixed import with_float_inputs

#: A layer's parameter 31 switches features off, whatever a program's options say. These bits are
#: FP16 arithmetic, FP16 storage and BF16 storage. The first two are on by default on Arm.
_IN_FP32 = "31=7"
#: Only pnnx's example program says which axis of each blob it took for the batch.
_BATCH_INDEX = re.compile(r"\b((?:in|out)\d+)\.numpy\((?:\), )?batch_index=(\d+)")
_ELSEWHERE = "Choose another backend, or change that part of the network."


def compile_graph(artifact: Artifact, request: Request) -> dict[str, Any]:
    graph = with_float_inputs(artifact.model)
    inputs, outputs = input_specs(graph), output_specs(graph)
    graph, reduced = without_rounding(graph) if artifact.precision == "int8" else (graph, [])
    graph = adapted(graph)
    param, weights = files(artifact)
    with scratch_folder() as scratch:  # pnnx writes ten files beside its input
        onnx.save(graph, scratch / "net.onnx")
        _run_pnnx(scratch, fp16=artifact.precision == "fp16")
        magic, counts, *layers = (scratch / "net.ncnn.param").read_text("utf-8").splitlines()
        _require_known(layers)
        batch = dict(_BATCH_INDEX.findall((scratch / "net_ncnn.py").read_text("utf-8")))
        data = (scratch / "net.ncnn.bin").read_bytes()
    if reduced:
        layers, data = quantize(layers, data, reduced)
    weights.write_bytes(data)
    sides = {"in": inputs, "out": outputs}
    blobs = {f"{side}{n}": spec for side, specs in sides.items() for n, spec in enumerate(specs)}
    names = _graph_names(blobs, layers) if request.read(NcnnOptions).ncnn_graph_names else {}
    layers = [f"{_renamed(layer, names)} {_IN_FP32}" for layer in layers]
    param.write_text("\n".join([magic, counts, *layers, ""]), "utf-8", newline="\n")
    built = {
        f"{side}puts": [
            {
                "name": names.get(f"{side}{number}", f"{side}{number}"),
                "batch_index": int(batch[f"{side}{number}"]),
                "shape": list(spec.shape),
                "dtype": spec.dtype,
                "of": spec.name,
            }
            for number, spec in enumerate(specs)
        ]
        for side, specs in sides.items()
    }
    try:
        run_isolated(partial(_try_once, Artifact(artifact.model, artifact.folder, built=built)))
    except GraphportError as error:
        cause = f"pnnx reported no error, but its model does not run. {error.cause}"
        raise GraphportError(cause, _ELSEWHERE) from error
    return built


def map_tensors(artifact: Artifact) -> list[TensorMap]:
    blobs = [*artifact.built["inputs"], *artifact.built["outputs"]]
    return [TensorMap(name=blob["of"], backend_name=blob["name"]) for blob in blobs]


def _graph_names(blobs: Mapping[str, TensorSpec], layers: list[str]) -> dict[str, str]:
    taken = {word for layer in layers for word in layer.split()[4:]} - blobs.keys()
    for spec in blobs.values():
        if spec.name in taken or not re.fullmatch(r"[!-<>-~]{1,255}", spec.name):
            raise RequestError(
                f"A blob of this ncnn model cannot be named {spec.name!r}.",
                "Rename that tensor, or leave --ncnn-graph-names out.",
            )
    return {blob: spec.name for blob, spec in blobs.items()}


def _renamed(layer: str, names: Mapping[str, str]) -> str:
    words = layer.split()
    return " ".join([*words[:4], *(names.get(word, word) for word in words[4:])])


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
