"""Loading an ONNX file or a bundle as a model."""

from __future__ import annotations

import shutil
from functools import partial
from pathlib import Path

import onnx

from graphport import Bundle
from graphport.graphs import all_nodes, input_specs, opset_of, read_graph
from graphport.plugin import (
    Check,
    Conversion,
    Model,
    NetworkReference,
    Request,
    RequestError,
    Source,
)
from graphport_onnx._excess import refuse_excess
from graphport_onnx._runtime import SourceRunner
from graphport_vision import describe_tensors

_STANDARD_DOMAINS = {"", "ai.onnx", "ai.onnx.ml"}


def load_file(source: Source, request: Request) -> Model:
    path = source.path
    if path is None or not path.is_file():
        raise RequestError(f"There is no file {source.text}.", "Check the path.")
    graph, files = _read(path)
    for value in graph.graph.input:
        if value.type.tensor_type.elem_type and not value.type.tensor_type.HasField("shape"):
            raise RequestError(
                f"The input {value.name!r} of {path} has no declared rank, so nothing can be fed.",
                "Export the model again, or give the input a shape with onnx's helpers.",
            )
    run = SourceRunner(graph)
    unchecked = _why_unchecked(graph, run)
    return Model(
        name=path.stem,
        task="tensors",
        framework="onnx",
        network=graph,
        outputs=tuple(output.name for output in graph.graph.output),
        description=describe_tensors(input_specs(graph)),
        reference=None if unchecked else NetworkReference(run),
        checks=unchecked,
        files=files,
        opset=opset_of(graph),
        custom_domains=_custom_domains(graph),
    )


def _why_unchecked(graph: onnx.ModelProto, run: SourceRunner) -> tuple[Check, ...]:
    """A compiler may have plugins for operators that ONNX Runtime lacks."""
    if domains := _custom_domains(graph):
        try:
            run.open()
        except RequestError:
            detail = f"ONNX Runtime cannot run its operators from {', '.join(sorted(domains))}"
            return (Check(name="source", status="not run", detail=detail),)
    return ()


def load_bundle(source: Source, request: Request) -> Model:
    bundle = Bundle(source.text)
    manifest = bundle.manifest
    files = bundle.check_files()
    if files.status == "failed" or manifest.network is None:
        problem = files.detail if files.status == "failed" else "it keeps no raw network"
        raise RequestError(
            f"{bundle.path} cannot be a source: {problem}.",
            "Copy the bundle again, or convert the original source.",
        )
    network = bundle.file(manifest.network)
    graph, _ = _read(network)
    return Model(
        name=manifest.name,
        task=manifest.task,
        framework="onnx",
        network=graph,
        outputs=tuple(output.name for output in graph.graph.output),
        description=manifest.description,
        reference=NetworkReference(SourceRunner(graph, manifest.batch)),
        labels=manifest.labels,
        files=(network,),
        assets={name: partial(_copy, bundle.file(name)) for name in manifest.assets},
        checks=(files,),
        batch=manifest.batch,
        opset=manifest.opset,
        custom_domains=_custom_domains(graph),
        bundle=bundle,
    )


def _copy(source: Path, target: Path, conversion: Conversion) -> None:
    shutil.copyfile(source, target)


def _custom_domains(graph: onnx.ModelProto) -> frozenset[str]:
    local = {function.domain for function in graph.functions}
    return frozenset({node.domain for node in all_nodes(graph)} - _STANDARD_DOMAINS - local)


def _read(path: Path) -> tuple[onnx.ModelProto, tuple[Path, ...]]:
    graph, files = read_graph(path)
    refuse_excess(graph, path)
    return graph, files
