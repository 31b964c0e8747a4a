"""Running a graph with its inner tensors in view, and the node at which two such runs part."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import onnx

from graphport.graphs import declare, input_specs, outline, write_graph
from graphport.pipeline import TOLERANCE, Expected
from graphport.plugin import Target, Tensors, scratch_folder

# A fault can grow on its way, so it is followed back to this share of its size at the output.
_SMALLEST_SHARE = 0.05


@dataclass(frozen=True)
class Run:
    graph: onnx.ModelProto
    #: The feeds, and what the nodes gave.
    tensors: Tensors


def gap(expected: Any, actual: Any) -> float:
    """The largest difference, as a share of the expected tensor's peak."""
    share, fault = Expected.of(expected).compare(actual)
    return math.inf if fault and expected.dtype.kind != "f" else share


def run_graph(target: Target, graph: onnx.ModelProto, feeds: Tensors) -> Run:
    feeds = dict(zip((spec.name for spec in input_specs(graph)), feeds.values(), strict=True))
    with scratch_folder() as folder:
        artifact = replace(target.artifact, model=folder / "model.onnx", folder=folder)
        write_graph(graph, artifact.model)
        with closing(replace(target, artifact=artifact).compile().open()) as runner:
            outputs = runner.run(feeds)
    arrays = {name: each for name, each in outputs.items() if isinstance(each, np.ndarray)}
    return Run(graph, {**feeds, **arrays})


def watch_graph(
    target: Target, graph: onnx.ModelProto, feeds: Tensors, like: Run | None = None
) -> Run:
    """A compiler needs the inner tensors' types, and gets those of an earlier run."""
    opened = _opened(graph, like.tensors if like else None)
    return replace(run_graph(target, opened, feeds), graph=graph)


def inner_bytes(graph: onnx.ModelProto, feeds: Tensors) -> int:
    """What ``watch_graph`` would hold, as far as shape inference can tell."""
    fixed = outline(graph)
    specs = zip(input_specs(graph), feeds.values(), strict=True)
    declare(fixed, [spec.model_copy(update={"shape": array.shape}) for spec, array in specs])
    del fixed.graph.value_info[:]
    inferred = onnx.shape_inference.infer_shapes(fixed, data_prop=True).graph.value_info
    shapes = ([dim.dim_value for dim in value.type.tensor_type.shape.dim] for value in inferred)
    return 4 * sum(map(math.prod, shapes))


def _opened(graph: onnx.ModelProto, known: Mapping[str, Any] | None) -> onnx.ModelProto:
    opened = onnx.ModelProto()
    opened.CopyFrom(graph)
    outputs = {"", *(value.name for value in graph.graph.output)}
    nodes = (node for node in graph.graph.node if node.op_type != "Constant")
    for name in (name for node in nodes for name in node.output if name not in outputs):
        if known is None:
            opened.graph.output.add(name=name)
        elif name in known and known[name].dtype == np.float32 and known[name].ndim:
            shape = [None] * known[name].ndim
            value = onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)
            opened.graph.output.append(value)
    return opened


def threshold_for(final_gap: float, limit: float) -> float:
    """A limit above the usual one was measured, and rounding errors reach a third of it."""
    rounding = limit / (3 if limit > TOLERANCE else 10)
    return min(limit, max(_SMALLEST_SHARE * final_gap, rounding))


def parting_node(first: Run, second: Run, limit: float) -> str | None:
    """Goes back from the outputs, through tensors that differ, to a node whose inputs agree."""
    nodes = list(second.graph.graph.node)
    places = {name: place for place, node in enumerate(nodes) for name in node.output}
    shared = places.keys() & first.tensors.keys() & second.tensors.keys()

    @cache
    def gap_of(name: str) -> float:
        return gap(first.tensors[name], second.tensors[name])

    def nearest_shared(names: Iterable[str]) -> Iterator[str]:
        pending, seen = list(names), set()
        while pending:
            if (name := pending.pop()) in places and name not in seen:
                seen.add(name)
                if name in shared:
                    yield name
                else:
                    pending.extend(nodes[places[name]].input)

    ends = list(nearest_shared(value.name for value in second.graph.graph.output))
    differing = [name for name in ends if gap_of(name) > limit]
    if not differing:
        return None
    threshold = threshold_for(max(map(gap_of, differing)), limit)
    while differing:
        name = min(differing, key=places.__getitem__)
        inputs = nearest_shared(nodes[places[name]].input)
        differing = [each for each in inputs if gap_of(each) > threshold]
    node = nodes[places[name]]
    # A step may have put new nodes before it, which have nothing to be compared with.
    added = [nodes[places[n]] for n in node.input if n in places and n not in first.tensors]
    added = [each for each in added if each.op_type != "Constant"]
    beside = f", or the new {added[0].op_type} before it" if added else ""
    return f"node {node.name or name!r} ({node.op_type}){beside}, {describe_gap(gap_of(name))}"


def describe_gap(share: float) -> str:
    if share == float("inf"):
        return "whose output has another shape or other values"
    return f"whose output is off by {share:.1e} of its largest value"
