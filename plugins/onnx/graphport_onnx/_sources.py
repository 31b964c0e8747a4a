"""Loading an ONNX file or a bundle as a model."""

from __future__ import annotations

from pathlib import Path

import onnx
from graphport import Bundle
from graphport.graphs import all_nodes, input_specs, opset_of
from graphport.plugin import Model, NetworkReference, Request, RequestError, Source, brief
from graphport_onnx._runtime import SourceRunner
from graphport_vision import describe_tensors

_STANDARD_DOMAINS = {"", "ai.onnx", "ai.onnx.ml"}


def load_file(source: Source, request: Request) -> Model:
    path = source.path
    if path is None or not path.is_file():
        raise RequestError(f"There is no file {source.text}.", "Check the path.")
    graph = _read(path)
    return Model(
        name=path.stem,
        task="tensors",
        framework="onnx",
        network=graph,
        outputs=tuple(output.name for output in graph.graph.output),
        description=describe_tensors(input_specs(graph)),
        reference=NetworkReference(SourceRunner(graph)),
        files=(path,),
        opset=opset_of(graph),
        custom_domains=_custom_domains(graph),
    )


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
    graph = _read(network)
    return Model(
        name=manifest.name,
        task=manifest.task,
        framework="onnx",
        network=graph,
        outputs=tuple(output.name for output in graph.graph.output),
        description=manifest.description,
        reference=NetworkReference(SourceRunner(graph)),
        labels=manifest.labels,
        files=(network,),
        checks=(files,),
        batch=manifest.batch,
        opset=manifest.opset,
        custom_domains=_custom_domains(graph),
        bundle=bundle,
    )


def _custom_domains(graph: onnx.ModelProto) -> frozenset[str]:
    local = {function.domain for function in graph.functions}
    return frozenset({node.domain for node in all_nodes(graph)} - _STANDARD_DOMAINS - local)


def _read(path: Path) -> onnx.ModelProto:
    fix = "Download or export it again. A file with external data needs that data beside it."
    try:
        graph = onnx.load(path, format="protobuf")
    except Exception as error:
        raise RequestError(
            f"{path} is cut short, or is not an ONNX file. {brief(error)}", fix
        ) from error
    if not (graph.graph.node and graph.graph.output and opset_of(graph)):
        raise RequestError(f"{path} holds no complete ONNX graph.", fix)
    return graph
