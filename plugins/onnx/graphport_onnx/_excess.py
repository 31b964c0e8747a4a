"""What a few bytes of a graph can ask of a runtime: vast tensors, and loops with no end."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import onnx
from onnx import helper, numpy_helper

from graphport.graphs import outline
from graphport.plugin import RequestError, limit_tensors

_MAX_ROUNDS = 1_000_000


def refuse_excess(model: onnx.ModelProto, path: Path) -> None:
    """As far as the file shows it. What depends on the inputs is left to the runtime."""
    sketch = outline(model)
    sketch.graph.ClearField("value_info")
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        sketch = onnx.shape_inference.infer_shapes(sketch, data_prop=True)
    for graph in _graphs(sketch.graph):
        shapes = {each.values.name: list(each.dims) for each in graph.sparse_initializer}
        widths = {}
        for value in (*graph.input, *graph.value_info, *graph.output):
            tensor = value.type.tensor_type
            shapes[value.name] = [dim.dim_value or 1 for dim in tensor.shape.dim]
            with suppress(KeyError):
                widths[value.name] = helper.tensor_dtype_to_np_dtype(tensor.elem_type).itemsize
        for name, shape in shapes.items():
            size = math.prod(max(length, 1) for length in shape) * widths.get(name, 4)
            limit_tensors(size, f"The tensor {name!r} of {path}")
    if _rounds(sketch.graph, {}) > _MAX_ROUNDS:
        raise RequestError(
            f"{path} has a loop with more iterations than the limit of {_MAX_ROUNDS:,}.",
            "Check that this is the right file.",
        )


def _bodies(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [each.g for each in node.attribute if each.HasField("g")]


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for body in _bodies(node):
            yield from _graphs(body)


def _rounds(graph: onnx.GraphProto, outer: Mapping[str, float]) -> float:
    """How often the busiest node is sure to run."""
    known, most = _scalars(graph, outer), 1.0
    for node in graph.node:
        for body in _bodies(node):
            own = _sure_rounds(node, body, known) if node.op_type == "Loop" else 1
            most = max(most, own * _rounds(body, known))
    return most


def _sure_rounds(loop: onnx.NodeProto, body: onnx.GraphProto, known: Mapping[str, float]) -> float:
    count, condition = (*loop.input, "", "")[:2]
    if condition:
        carried = {value.name: 1.0 for value in body.input[1:2]}
        goes_on = body.output and _scalars(body, {**known, **carried}).get(body.output[0].name)
        if not (known.get(condition) and goes_on):
            return 1
    return known.get(count, 1) if count else math.inf


def _scalars(graph: onnx.GraphProto, outer: Mapping[str, float]) -> dict[str, float]:
    known = dict(outer)

    def learn(name: str, tensor: onnx.TensorProto) -> None:
        if math.prod(tensor.dims) == 1:
            with suppress(ValueError, TypeError, KeyError):
                known[name] = float(numpy_helper.to_array(tensor).item())

    for tensor in graph.initializer:
        learn(tensor.name, tensor)
    for node in (node for node in graph.node if node.output):
        if node.op_type == "Constant" and node.attribute:
            if node.attribute[0].name == "value_int":
                known[node.output[0]] = node.attribute[0].i
            learn(node.output[0], node.attribute[0].t)
        elif node.op_type in ("Identity", "Cast") and node.input and node.input[0] in known:
            known[node.output[0]] = known[node.input[0]]
    return known
