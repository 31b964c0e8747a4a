"""From the ONNX graph to IR files."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import onnx

from graphport.graphs import input_specs
from graphport.plugin import Artifact, GraphportError, Request, RequestError, note
from graphport_openvino._bf16 import with_bf16_layers
from graphport_openvino._device import Device
from graphport_openvino._files import Built, paths
from graphport_openvino._library import import_openvino, reason
from graphport_openvino._options import FileOptions


def write_ir(artifact: Artifact, request: Request) -> dict[str, Any]:
    openvino, device = import_openvino(), Device(request)
    graph = onnx.load(artifact.model)
    built = Built(
        openvino=openvino.__version__,
        inputs={
            spec.name: tuple(-1 if isinstance(dim, str) else dim for dim in spec.shape)
            for spec in input_specs(graph)
        },
        outputs=tuple(value.name for value in graph.graph.output),
    )
    if artifact.precision == "bf16":
        graph = with_bf16_layers(graph)
    if artifact.precision == "fp16" and "fp16" not in device.native:
        note(f"{device} has no native FP16, so OpenVINO computes in FP32 on the FP16 weights.")
    model = _translate(device, graph)
    device.compile(model, device.settings(artifact.precision))  # what it cannot take fails now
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


def _translate(device: Device, graph: onnx.ModelProto) -> Any:
    try:
        return device.core.read_model(graph.SerializeToString())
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
