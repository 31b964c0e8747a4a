"""Running a graph with larger rounding errors than its own, to see how it amplifies them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from copy import deepcopy
from typing import Any

import onnx
from onnx import helper, shape_inference

from graphport.graphs import outline

#: Eight steps of a float32, as for PyTorch's layers.
_SIZE = 2**-20
_SUMS = {"Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum"}

#: Within ``rounding_noise``, the sessions of noisy graphs. They take memory, so they end with it.
noisy_sessions: ContextVar[dict[object, Any] | None] = ContextVar("noisy_sessions", default=None)


@contextmanager
def rounding_noise() -> Iterator[None]:
    token = noisy_sessions.set({})
    try:
        yield
    finally:
        noisy_sessions.reset(token)


def with_noise(source: onnx.ModelProto) -> onnx.ModelProto:
    model, known = deepcopy(source), shape_inference.infer_shapes(outline(source)).graph
    graph, nodes = model.graph, []
    typed = ((each.name, each.type.tensor_type) for each in (*known.value_info, *known.output))
    floats = {name for name, kind in typed if kind.elem_type == onnx.TensorProto.FLOAT}
    for seed, node in enumerate(graph.node):
        nodes.append(node)
        if node.op_type in _SUMS and (name := node.output[0]) in floats:
            node.output[0] = exact = f"{name}/before_noise"
            span: dict[str, Any] = {"low": 1 - _SIZE, "high": 1 + _SIZE, "seed": float(seed)}
            nodes.append(helper.make_node("RandomUniformLike", [exact], [f"{name}/noise"], **span))
            nodes.append(helper.make_node("Mul", [exact, f"{name}/noise"], [name]))
    del graph.node[:]
    graph.node.extend(nodes)
    return model
