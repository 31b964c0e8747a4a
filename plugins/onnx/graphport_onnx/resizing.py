"""What a ``Resize`` does, in terms that any runtime has. ONNX has dozens of ways to say it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from graphport_onnx._runtime import SourceRunner
from graphport_onnx.fixed import FixedGraph, Node, unsupported

__all__ = ["Resampling", "resampling_of"]


@dataclass(frozen=True)
class Resampling:
    """A resized map is ``matrices[0] @ map @ matrices[1].T``."""

    #: "repeat" is nearest by a whole factor. The next two are bilinear, without and with aligned
    #: corners. Any other must be computed with the matrices.
    kind: Literal["repeat", "half-pixel", "corners", "other"]
    matrices: tuple[NDArray[Any], NDArray[Any]]


def resampling_of(graph: FixedGraph, node: Node, runtime: str) -> Resampling:
    """Measure a Resize ``node`` of the ``graph``. Errors name the ``runtime``."""
    before, after = graph.shapes[node.inputs[0]], graph.shapes[node.outputs[0]]
    settled = all(name in graph.constants for name in filter(None, node.inputs[1:]))
    plain = settled and "axes" not in node.attributes and "crop" not in str(node.attributes)
    if len(before) != 4 or before[:2] != after[:2] or not plain:
        raise unsupported(runtime, f"Resize of more than height and width (node {node.name!r})")
    rows, columns = (_matrix(graph, node, axis) for axis in (2, 3))
    for kind in ("repeat", "half-pixel", "corners"):
        if all(np.allclose(m, _usual(kind, *m.shape), atol=1e-4) for m in (rows, columns)):
            return Resampling(kind, (rows, columns))
    return Resampling("other", (rows, columns))


def _matrix(graph: FixedGraph, node: Node, axis: int) -> NDArray[Any]:
    """The node resizes each row of an identity matrix, which lies in the channels."""
    length = graph.shapes[node.inputs[0]][axis]
    shape = [1, length, 1, 1]
    shape[axis] = length
    setting = next(n for n in node.inputs[:1:-1] if n and graph.constants[n].size)
    given = graph.constants[setting]
    own = np.ones(4, given.dtype) if given.dtype.kind == "f" else np.array(shape)
    own[axis] = given[axis]
    inputs = ["x", "", *([""] if given.dtype.kind != "f" else []), "setting"]
    body = helper.make_graph(
        [helper.make_node("Resize", inputs, ["y"], **node.attributes)],
        "resize",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(own, "setting")],
    )
    model = helper.make_model(body, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)
    resized = SourceRunner(model)({"x": np.eye(length, dtype=np.float32).reshape(shape)})["y"]
    return np.ascontiguousarray(resized.reshape(length, -1).T)


def _usual(kind: str, after: int, before: int) -> NDArray[Any]:
    places = np.arange(after, dtype=np.float64)
    if kind == "repeat":
        places = places // (after // before) if after % before == 0 else places + np.inf
    elif kind == "corners":
        places *= (before - 1) / max(after - 1, 1)
    else:
        places = np.clip((places + 0.5) * before / after - 0.5, 0, before - 1)
    return np.asarray(np.maximum(1 - np.abs(places[:, None] - np.arange(before)), 0))
