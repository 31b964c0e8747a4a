"""The text of ``config.pbtxt``."""

from __future__ import annotations

import re
from typing import Any

from graphport.plugin import RequestError, TensorSpec, note
from graphport_triton._served import Served

CONFIG, LABELS = "config.pbtxt", "labels.txt"
_DEFAULT_BATCH = 8
_KINDS = {"float": "FP", "bfloat": "BF", "int": "INT", "uint": "UINT", "bool": "BOOL"}


def max_batch_size(manifest: Any, served: Served, asked: int | None) -> int:
    """Triton's ``max_batch_size``. At 0 it does not batch, and the config has the whole shapes."""
    if served.backend == "openvino":
        # It takes a smaller batch only by padding it, into a tensor that must have a fixed shape.
        if asked:
            raise RequestError(
                "Triton's OpenVINO refuses requests that are smaller than --max-batch-size.",
                "Leave --max-batch-size out. Clients can then send any batch that the model takes.",
            )
        return 0
    shapes = [spec.shape for spec in (*manifest.inputs, *manifest.outputs)]
    firsts = {shape[:1] for shape in shapes}
    axis = manifest.axes.get(next(iter(*firsts), None)) if len(firsts) == 1 else None
    alone = all(shape and shape.count(shape[0]) == 1 for shape in shapes)
    low, high = (axis.extent.low, axis.extent.high) if axis and alone else (0, 0)
    if low and (built := served.profile.get(manifest.inputs[0].name)):
        low, high = built["min"][0], built["max"][0]
    if low != 1:
        if asked:
            raise RequestError(
                "Triton batches only if all tensors start with one dynamic axis from 1 up.",
                "Leave --max-batch-size out, or convert the source with --batch 1..8.",
            )
        return 0
    if asked is not None and not 0 <= asked <= (high or 2**31 - 1):
        raise RequestError(
            f"--max-batch-size cannot be {asked}: the model takes 1..{high or 'any'}.",
            "Give a number in that range, or 0 for no batching.",
        )
    given = manifest.options.get("batch")
    stated = manifest.batch or (given and given.value) or "batch" in str(shapes[0][0]).lower()
    if not stated and asked is None:  # Triton would mix requests along that axis
        note("The first axis is not known to be a batch. If it is, give --max-batch-size.")
        return 0
    return int(high or _DEFAULT_BATCH) if asked is None else asked


def scored_output(manifest: Any) -> str | None:
    """The output for which Triton can give class names."""
    classifies = manifest.task == "classification" and manifest.labels
    return manifest.outputs[0].name if classifies else None


def config_text(name: str, manifest: Any, served: Served, batch: int) -> str:
    lines = [f"name: {_quoted(name)}", f"backend: {_quoted(served.backend)}"]
    lines.append(f"max_batch_size: {batch}")
    for side, specs in (("input", manifest.inputs), ("output", manifest.outputs)):
        for spec in specs:
            if not spec.shape and served.backend != "onnxruntime":
                raise RequestError(
                    f"Triton's {served.backend} backend cannot serve the scalar {spec.name}.",
                    "Convert the bundle itself with --backend onnxruntime, and serve that.",
                )
            fields = _tensor(spec, "int32" if spec.name in served.narrowed else spec.dtype, batch)
            if side == "output" and spec.name == scored_output(manifest):
                fields.append(f"label_filename: {_quoted(LABELS)}")
            lines += [f"{side} {{", *(f"  {each}" for each in fields), "}"]
    if batch > 1:
        lines.append("dynamic_batching { }")
    for key, value in served.parameters.items():
        lines.append(f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}')
    return "\n".join(lines) + "\n"


def _tensor(spec: TensorSpec, dtype: str, batch: int) -> list[str]:
    match = re.fullmatch(r"([a-z]+)(8|16|32|64|)", dtype)
    if not match or match[1] not in _KINDS:
        raise RequestError(f"Triton has no type for {spec}.", "Export the model with another.")
    dims = [-1 if isinstance(dim, str) else dim for dim in spec.shape[bool(batch) :]]
    fields = [f"name: {_quoted(spec.name)}", f"data_type: TYPE_{_KINDS[match[1]]}{match[2]}"]
    # Triton takes no empty dims, and an empty reshape only where it adds the batch axis.
    return [*fields, f"dims: {dims or [1]}", *["reshape { shape: [] }"] * bool(batch and not dims)]


def _quoted(text: str) -> str:
    plain = (32 <= byte < 127 and chr(byte) not in '"\\' for byte in text.encode())
    pairs = zip(text.encode(), plain, strict=True)
    return '"{}"'.format("".join(chr(byte) if kept else f"\\{byte:03o}" for byte, kept in pairs))
