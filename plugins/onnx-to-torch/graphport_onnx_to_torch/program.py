"""A graph as a program that ``torch.export`` has traced."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from typing import Any

import numpy as np
import torch

from graphport.plugin import Artifact, GraphportError, brief
from graphport_onnx.fixed import FixedGraph, Node, unsupported
from graphport_onnx_to_torch._operators import OPERATORS, Call

__all__ = ["GraphModule", "converting", "export_batched", "export_program"]


class GraphModule(torch.nn.Module):
    """Computes a ``graph``, by position. Errors name the ``runtime`` that it is meant for.

    ``shapes`` replace the graph's, and have -1 for a length that varies.
    """

    def __init__(
        self, graph: FixedGraph, runtime: str, shapes: Mapping[str, tuple[int, ...]] | None = None
    ) -> None:
        super().__init__()
        graph.require(runtime, OPERATORS)
        self._graph, self._runtime, self._shapes = graph, runtime, shapes or graph.shapes
        constants = {name: array for name, array in graph.constants.items() if array.size}
        for name in graph.makers:  # these runtimes take a bias in float, and quantize it again
            if (grid := graph.dequantized(name)) and grid.zero.dtype == np.int32:
                constants[name] = (constants.pop(grid.integers) * grid.scale).astype("f4")
        self._buffer_names = {name: f"constant_{n}" for n, name in enumerate(constants)}
        for name, own in self._buffer_names.items():
            self.register_buffer(own, torch.from_numpy(np.array(constants[name], order="C")))

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        graph = self._graph
        values: dict[str, Any] = {n: getattr(self, own) for n, own in self._buffer_names.items()}
        values |= {spec.name: each for spec, each in zip(graph.inputs, inputs, strict=True)}

        def compute(node: Node) -> Any:
            call = Call(graph, node, self._runtime, self._shapes[node.outputs[0]])
            return OPERATORS[node.op](call, *map(read, node.inputs))

        def read(name: str) -> Any:
            # Converters find a quantized layer only if each reader has a dequantize of its own.
            if name not in values and graph.dequantized(name):
                return compute(graph.makers[name])
            return values.get(name)

        for node in (node for node in graph.nodes if node.op != "DequantizeLinear"):
            results = compute(node)
            results = results if isinstance(results, tuple) else (results,)
            values |= zip(node.outputs, results, strict=False)
        return tuple(read(spec.name) for spec in graph.outputs)


def export_program(
    graph: FixedGraph, runtime: str, floats: bool = False
) -> torch.export.ExportedProgram:
    """The traced ``GraphModule`` of ``graph`` and ``runtime``. ``floats`` stand for any bytes."""
    return torch.export.export(GraphModule(graph, runtime).eval(), _zeros(graph, floats))


def export_batched(
    artifact: Artifact, runtime: str, floats: bool = False
) -> torch.export.ExportedProgram:
    """For an ``artifact`` whose batch varies. ``runtime`` and ``floats`` are as above."""
    ((name, axis),) = artifact.axes.items()
    graph, other = (FixedGraph(artifact.model, {name: length}) for length in (2, 3))
    for node in graph.nodes:
        operands = () if node.op == "Resize" else node.inputs  # its sizes are read as a shape
        known = (name for name in operands if name in graph.constants)
        changed = any(not np.array_equal(graph.constants[n], other.constants[n]) for n in known)
        if changed or (node.op == "Slice" and _slices_batch(graph, other, node)):
            raise unsupported(runtime, f"{node.op} with a batch that varies (node {node.name!r})")
    shapes = {
        name: tuple(a if a == b else -1 for a, b in zip(shape, other.shapes[name], strict=True))
        for name, shape in graph.shapes.items()
    }
    batch = torch.export.Dim(name, min=axis.extent.low, max=axis.extent.high)
    module, axes = GraphModule(graph, runtime, shapes).eval(), ({0: batch},) * len(graph.inputs)
    return torch.export.export(module, _zeros(graph, floats), dynamic_shapes=(axes,))


@contextmanager
def converting(runtime: str) -> Iterator[None]:
    """Turns whatever the converter for a ``runtime`` raises into a clear error, and quiets it."""
    try:
        with warnings.catch_warnings(), redirect_stderr(StringIO()):  # its progress bars
            warnings.simplefilter("ignore")
            yield
    except (GraphportError, MemoryError, OSError):
        raise
    except Exception as error:
        raise GraphportError(
            f"The converter for {runtime} failed. {brief(error)}",
            "Choose another backend, or change that part of the network.",
        ) from error


def _slices_batch(graph: FixedGraph, other: FixedGraph, node: Node) -> bool:
    before, later = (each.shapes[node.inputs[0]] for each in (graph, other))
    sides = zip(before, later, graph.shapes[node.outputs[0]], strict=True)
    return any(a != b and a != after for a, b, after in sides)


def _zeros(graph: FixedGraph, floats: bool) -> tuple[torch.Tensor, ...]:
    zeros = [torch.from_numpy(np.zeros(spec.shape_at({}), spec.dtype)) for spec in graph.inputs]
    return tuple(each.float() if floats and each.dtype == torch.uint8 else each for each in zeros)
