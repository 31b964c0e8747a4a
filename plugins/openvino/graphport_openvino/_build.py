"""From the ONNX graph to IR files."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from graphport.graphs import input_specs
from graphport.plugin import Artifact, ConvertOptions, GraphportError, Request, RequestError, note
from graphport_openvino._device import Device, import_openvino, reason
from graphport_openvino._files import Built, paths
from graphport_openvino._options import FileOptions


def write_ir(artifact: Artifact, request: Request) -> dict[str, Any]:
    openvino, device = import_openvino(), Device(request)
    graph = onnx.load(artifact.model, load_external_data=False)
    built = Built(
        openvino=openvino.__version__,
        inputs={
            spec.name: tuple(-1 if isinstance(dim, str) else dim for dim in spec.shape)
            for spec in input_specs(graph)
        },
        outputs=tuple(value.name for value in graph.graph.output),
    )
    bf16 = artifact.precision == "bf16"
    source = _with_bf16_layers(graph).SerializeToString() if bf16 else artifact.model
    del graph
    if artifact.precision == "fp16" and "fp16" not in device.native:
        note(f"{device} has no native FP16, so OpenVINO computes in FP32 on the FP16 weights.")
    model = _translate(device, source)
    # What it cannot take fails now. INT8 takes long to compile, so that is left to its checks.
    if not (artifact.precision == "int8" and request.read(ConvertOptions).verify):
        device.compile(model, device.settings(artifact.precision))
    if shapes := request.read(FileOptions).openvino_input_shape:
        _state_shapes(model, built, shapes)
    # Of the settings that keep a precision, OpenVINO reads this one alone from the file.
    model.set_rt_info("0", ["runtime_options", "DYNAMIC_QUANTIZATION_GROUP_SIZE"])
    xml, _ = paths(artifact)
    try:
        openvino.save_model(model, xml, compress_to_fp16=False)
    except RuntimeError as error:
        raise GraphportError(
            f"OpenVINO cannot write {xml.name}. {reason(error)}", "Check the space on the disk."
        ) from error
    return built.model_dump(mode="json")


def _translate(device: Device, source: Path | bytes) -> Any:
    try:
        return device.core.read_model(source)
    except RuntimeError as error:
        fix = "Choose another backend, or try another --opset or a newer OpenVINO."
        if lacking := re.search("No conversion rule found for operations: (.*)", str(error)):
            names = re.sub(r"-\d+", "", lacking[1]).strip()
            raise RequestError(f"OpenVINO lacks these operators: {names}.", fix) from error
        failed = re.search("Conversion is failed for: (.*)", str(error))
        what = re.sub(r"-\d+", "", failed[1]).strip() if failed else "the graph"
        raise GraphportError(f"OpenVINO cannot translate {what}. {reason(error)}", fix) from error


def _state_shapes(model: Any, built: Built, texts: Sequence[str]) -> None:
    """Nothing is folded, so the IR can still be reshaped to all that the graph takes."""
    shapes = [[int(length) for length in text.split("x")] for text in texts]
    asked = f"The IR cannot state the input shape {' and '.join(texts)}"
    fix = "Change --openvino-input-shape."
    fits = len(shapes) == len(built.inputs) and all(
        len(shape) == len(taken) and all(t in (-1, s) for s, t in zip(shape, taken, strict=True))
        for shape, taken in zip(shapes, built.inputs.values(), strict=True)
    )
    if not fits:
        taken = " and ".join("x".join(map(str, shape)) for shape in built.inputs.values())
        raise RequestError(f"{asked}: the model takes {taken}.", fix)
    try:
        model.reshape(dict(zip(built.inputs, shapes, strict=True)))
    except RuntimeError as error:
        raise RequestError(
            f"{asked}: the model's layers do not fit it. {reason(error)}",
            f"{fix} Most models need sides that are multiples of 32.",
        ) from error


_BF16, _FLOAT = ir.DataType.BFLOAT16, ir.DataType.FLOAT


def _with_bf16_layers(graph: onnx.ModelProto) -> onnx.ModelProto:
    """A node that reads BF16 values alone, and whose results are rounded, takes that type.

    The result is for OpenVINO only: ONNX allows BF16 in few operators before opset 22.
    """
    model = ir.from_proto(onnx.shape_inference.infer_shapes(graph))
    for node in [node for node in model.graph if _between_casts(node)]:
        for place, value in enumerate(_data(node)):
            if narrow := _widened_from(value):
                node.replace_input_with(place, narrow)
        for result in node.outputs:
            result.dtype = _BF16
    for node in model.graph:
        if _rounds(node) and (source := node.inputs[0]) and source.dtype == _BF16:
            for reader, place in tuple(node.outputs[0].uses()):
                reader.replace_input_with(place, source)
    RemoveUnusedNodesPass()(model)
    return ir.to_proto(model)


def _data(node: ir.Node) -> list[ir.Value | None]:
    return list(node.inputs[:1] if node.op_type == "Resize" else node.inputs)


def _rounds(node: ir.Node) -> bool:
    return node.op_type == "Cast" and node.attributes["to"].value == _BF16


def _widened_from(value: ir.Value | None) -> ir.Value | None:
    cast = value.producer() if value else None
    source = cast.inputs[0] if cast and cast.op_type == "Cast" else None
    widened = value and source and (source.dtype, value.dtype) == (_BF16, _FLOAT)
    return source if widened else None


def _between_casts(node: ir.Node) -> bool:
    floats = [value for value in _data(node) if value and value.dtype in (_FLOAT, None)]
    readers = [reader for result in node.outputs for reader in result.consumers()]
    return (
        node.op_type != "Cast"
        and bool(floats and readers)
        and all(map(_widened_from, floats))
        and all(map(_rounds, readers))
        and not any(result.is_graph_output() for result in node.outputs)
    )
