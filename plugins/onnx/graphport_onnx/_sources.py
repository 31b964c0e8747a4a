"""Loading an ONNX file or a bundle as a model."""

from __future__ import annotations

import shutil
from dataclasses import replace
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
    note,
)
from graphport_onnx._excess import refuse_excess
from graphport_onnx._mmdeploy import nodes as mmdeploy
from graphport_onnx._mmdeploy.reference import PiecewiseRunner
from graphport_onnx._mmdeploy.rewrite import with_32_bit_outputs
from graphport_onnx._nms_settings import Selection
from graphport_onnx._runtime import SourceRunner
from graphport_onnx._tensors.description import DetectionOutputs, describe_tensors

_STANDARD_DOMAINS = {"", "ai.onnx", "ai.onnx.ml"}
_QUANTIZING = {"QuantizeLinear", "DynamicQuantizeLinear", "QLinearConv", "QLinearMatMul"}


def load_file(source: Source, request: Request) -> Model:
    path = source.path
    if path is None or not path.is_file():
        raise RequestError(f"There is no file {source.text}.", "Check the path.")
    graph, files = _read(path)
    for value in graph.graph.input:
        if value.type.tensor_type.elem_type and not value.type.tensor_type.HasField("shape"):
            raise RequestError(
                f"The input {value.name!r} of {path} has no declared rank, so it cannot be run.",
                "Export the model again, or give the input a shape with onnx's helpers.",
            )
    run = SourceRunner(graph)
    model = Model(
        name=path.stem,
        task="tensors",
        framework="onnx",
        network=graph,
        outputs=tuple(output.name for output in graph.graph.output),
        description=describe_tensors(input_specs(graph)),
        reference=NetworkReference(run),
        files=files,
        opset=opset_of(graph),
        precision=_precision(graph),
        custom_domains=_custom_domains(graph),
    )
    if not model.custom_domains:
        return model
    lacking = mmdeploy.without_standard_form(graph)
    if model.custom_domains <= mmdeploy.DOMAINS and not lacking:
        return _from_mmdeploy(model)
    try:
        run.open()
    except RequestError:  # a compiler may have plugins for them
        what = ", ".join(sorted(lacking)) or f"from {', '.join(sorted(model.custom_domains))}"
        detail = f"ONNX Runtime cannot run its operators {what}"
        check = Check(name="source", status="not run", detail=detail)
        return replace(model, reference=None, checks=(check,))
    return model


def _from_mmdeploy(model: Model) -> Model:
    """The exporter rewrites its operators, since their form depends on the backend."""
    graph, detections = with_32_bit_outputs(model.network), None
    operators = ", ".join(sorted({node.op_type for node in mmdeploy.own_nodes(graph)}))
    note(
        f"mmdeploy's {operators} become standard operators. The reference is the unchanged "
        "file, with those nodes computed in numpy."
    )
    if final := mmdeploy.final_nms(graph):
        dets, labels, given = final
        selection = Selection(
            score_threshold=given["score_threshold"],
            iou_threshold=given["iou_threshold"],
            max_detections=given["keep_topk"],
        )
        detections = DetectionOutputs(dets=dets, labels=labels, selection=selection)
    return replace(
        model,
        description={**model.description, "detections": detections and detections.as_json()},
        reference=NetworkReference(PiecewiseRunner(graph)),
        opset=max(opset_of(graph), mmdeploy.lowest_opset(graph)),
        custom_domains=frozenset(),
    )


def _precision(graph: onnx.ModelProto) -> str:
    """The lowest that any of its layers computes in."""
    nodes = list(all_nodes(graph))
    if any(node.op_type in _QUANTIZING for node in nodes):
        return "int8"
    half = onnx.TensorProto.FLOAT16
    halves = {tensor.name for tensor in graph.graph.initializer if tensor.data_type == half}
    halves |= {v.name for v in graph.graph.input if v.type.tensor_type.elem_type == half}
    for node in nodes:
        if any(a.t.data_type == half or (a.name, a.i) == ("to", half) for a in node.attribute):
            halves.update(node.output)
    # Weights that are only stored as float16 are read by nothing but a cast.
    computes = any(node.op_type != "Cast" and halves.intersection(node.input) for node in nodes)
    return "fp16" if computes else "fp32"


def load_bundle(source: Source, request: Request) -> Model:
    bundle = Bundle(source.text)
    manifest = bundle.manifest
    files = bundle.check_files(besides=_own_labels(bundle, request))
    if files.status == "failed" or manifest.network is None:
        problem = files.detail if files.status == "failed" else "it keeps no raw network"
        raise RequestError(
            f"{bundle.path} cannot be a source: {problem}.",
            "Copy the bundle again, or convert the original source.",
        )
    network = bundle.file(manifest.network)
    graph, parts = _read(network)
    return Model(
        name=manifest.name,
        task=manifest.task,
        framework="onnx",
        network=graph,
        outputs=tuple(output.name for output in graph.graph.output),
        description=manifest.description,
        reference=NetworkReference(SourceRunner(graph, manifest.batch)),
        labels=manifest.labels,
        files=parts,
        assets={name: partial(_copy, bundle.file(name)) for name in manifest.assets},
        checks=(files,),
        batch=manifest.batch,
        opset=manifest.opset,
        precision=manifest.source_precision,
        custom_domains=_custom_domains(graph),
        bundle=bundle,
    )


def _own_labels(bundle: Bundle, request: Request) -> tuple[str, ...]:
    """Editing a bundle's labels.txt, and giving it as --labels, renames the classes."""
    given = request.given.get("labels")
    own = bundle.path.resolve() / "labels.txt"
    return (own.name,) if isinstance(given, str | Path) and Path(given).resolve() == own else ()


def _copy(source: Path, target: Path, conversion: Conversion) -> None:
    shutil.copyfile(source, target)


def _custom_domains(graph: onnx.ModelProto) -> frozenset[str]:
    local = {function.domain for function in graph.functions}
    return frozenset({node.domain for node in all_nodes(graph)} - _STANDARD_DOMAINS - local)


def _read(path: Path) -> tuple[onnx.ModelProto, tuple[Path, ...]]:
    graph, files = read_graph(path)
    refuse_excess(graph, path)
    return graph, files
