"""An FP32 network, laid open: its layers by name, its tensors' types, and its work."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from functools import cached_property
from typing import Any, TypeVar

import onnx
import onnx_ir as ir
from onnx import numpy_helper
from onnx_ir.passes.common import (
    IdentityEliminationPass,
    InlinePass,
    LiftConstantsToInitializersPass,
    RemoveUnusedNodesPass,
)

from graphport.plugin import (
    Conversion,
    RequestError,
    Tensors,
    in_parallel,
    note,
    threads_per_call,
    track,
)
from graphport_onnx._options import FloatOptions
from graphport_onnx._runtime import SourceRunner, reads

T = TypeVar("T")
#: The operators whose multiply-accumulates are counted.
HEAVY = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum"})
_MOST_BINS = 64
_REDUCED = frozenset({"DequantizeLinear", "DynamicQuantizeLinear", "QLinearConv", "QLinearMatMul"})


class Network:
    """A copy in which each node has a name of its own, and each constant is an initializer."""

    def __init__(self, source: onnx.ModelProto) -> None:
        model = ir.from_proto(source)
        for step in (
            InlinePass(),
            LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
            IdentityEliminationPass(),
        ):
            step(model)
        self.graph = ir.to_proto(model)
        self.graph.ir_version = max(self.graph.ir_version, 4)
        body = self.graph.graph
        inferred = onnx.shape_inference.infer_shapes(self.graph).graph
        body.ClearField("value_info")
        self.constants = {tensor.name: tensor for tensor in body.initializer}
        self.types = {
            value.name: value.type.tensor_type.elem_type
            for value in (*inferred.value_info, *body.input, *body.output)
        } | {name: tensor.data_type for name, tensor in self.constants.items()}
        self.outputs = {value.name for value in body.output}
        self.nodes: dict[str, onnx.NodeProto] = {}
        self.readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in body.node:
            node.name = node.name or next(filter(None, node.output))
            while node.name in self.nodes:
                node.name += "'"
            self.nodes[node.name] = node
            for name in dict.fromkeys(reads(node)):
                self.readers[name].append(node)
        self._producers = {name: node for node in body.node for name in node.output}
        heavy = (node for node in body.node if node.op_type in HEAVY and not node.domain)
        self.heavy = {node.name: node for node in heavy if not self._averages_bins(node)}
        self._refuse_reduced()

    def is_float(self, name: str) -> bool:
        return self.types.get(name) == onnx.TensorProto.FLOAT

    def before_heavy(self) -> set[str]:
        """The tensors that lead to a heavy layer. All that follows the last ones is decoding."""
        leading: set[str] = set()
        for node in reversed(self.nodes.values()):
            if node.name in self.heavy or leading.intersection(node.output):
                leading.update(reads(node))
        return leading

    def user_float_layers(self, conversion: Conversion) -> dict[str, str]:
        kept: dict[str, str] = {}
        for wanted in conversion.request.read(FloatOptions).keep_float:
            names = [name for name, node in self.nodes.items() if wanted in (name, node.op_type)]
            if not names and onnx.defs.has(wanted):
                note(f"--keep-float {wanted} changes nothing: the network has no such operator.")
            elif not names:
                raise RequestError(
                    f"--keep-float {wanted}: the network has no such layer or operator.",
                    f"Give an operator such as Conv, or a node's name such as "
                    f"{next(iter(self.heavy or self.nodes))}.",
                )
            kept |= dict.fromkeys(names, "--keep-float")
        return kept

    @cached_property
    def shell(self) -> onnx.ModelProto:
        """The model without its nodes and constants."""
        shell = deepcopy(self.graph)
        shell.graph.ClearField("node")
        shell.graph.ClearField("initializer")
        return onnx.load_from_string(shell.SerializeToString())  # which frees their memory

    def watch(
        self, batches: Sequence[Tensors], names: Iterable[str], added: Sequence[onnx.NodeProto] = ()
    ) -> Iterator[Tensors]:
        """For each batch, the named tensors. ``added`` nodes may compute some of them."""
        run = SourceRunner(self._tapped(names, added))
        for batch in track(batches):
            yield {**batch, **run(batch)}

    def summaries(
        self,
        batches: Sequence[Tensors],
        names: Iterable[str],
        summarize: Callable[[Tensors], T],
        parallel: bool,
    ) -> Iterator[T]:
        """As ``watch``, with what ``summarize`` makes of the tensors."""
        if not parallel:
            return map(summarize, self.watch(batches, names))
        run = SourceRunner(self._tapped(names, ()), threads=threads_per_call())
        run.open()
        return in_parallel(lambda batch: summarize({**batch, **run(batch)}), track(batches))

    def shapes(self, batch: Tensors) -> dict[str, list[int]]:
        """Of what the heavy layers read and write, for this batch."""
        names = {name for node in self.heavy.values() for name in (*node.input[:2], *node.output)}
        nodes = [
            onnx.helper.make_node("Shape", [name], [f"{name}/shape"]) for name in sorted(names)
        ]
        (seen,) = self.watch([batch], [node.output[0] for node in nodes], nodes)
        return {name: seen[f"{name}/shape"].tolist() for name in names}

    def work(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
        """The multiply-accumulates of each heavy layer."""
        return {name: _multiply_accumulates(node, shapes) for name, node in self.heavy.items()}

    def _averages_bins(self, node: onnx.NodeProto) -> bool:
        """YOLO's files decode boxes with a layer whose weights are 0, 1, 2 and so on."""
        weights = self.constants.get(node.input[-1])
        if weights is None or not 1 < math.prod(weights.dims) <= _MOST_BINS:
            return False
        values, before = numpy_helper.to_array(weights).ravel(), self._producers.get(node.input[0])
        while before and before.op_type in ("Transpose", "Reshape"):
            before = self._producers.get(before.input[0])
        counts = values.tolist() == list(range(len(values)))
        return bool(counts and before and before.op_type == "Softmax")

    def _tapped(self, names: Iterable[str], added: Sequence[onnx.NodeProto]) -> onnx.ModelProto:
        graph = deepcopy(self.graph)
        graph.graph.node.extend(added)
        inputs = {value.name for value in graph.graph.input}
        wanted = [name for name in dict.fromkeys(names) if name not in self.outputs | inputs]
        graph.graph.output.extend(onnx.ValueInfoProto(name=name) for name in wanted)
        return graph

    def _refuse_reduced(self) -> None:
        operators = {node.op_type for node in self.nodes.values()}
        halves = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)
        if operators & _REDUCED or any(t.data_type in halves for t in self.constants.values()):
            raise RequestError(
                "The source is at a reduced precision already.",
                "Give the FP32 model or its bundle, or leave --precision out.",
            )


def attribute(node: onnx.NodeProto, name: str, default: Any) -> Any:
    values = (onnx.helper.get_attribute_value(a) for a in node.attribute if a.name == name)
    return next(values, default)


def pruned(graph: onnx.ModelProto) -> onnx.ModelProto:
    """In order, and without what nothing reads."""
    model = ir.from_proto(graph)
    model.graph.sort()
    RemoveUnusedNodesPass()(model)
    return ir.to_proto(model)


def _multiply_accumulates(node: onnx.NodeProto, shapes: Mapping[str, Sequence[int]]) -> int:
    first, result = shapes[node.input[0]], math.prod(shapes[node.output[0]])
    if node.op_type == "Conv":
        return result * math.prod(shapes[node.input[1]][1:])
    if node.op_type == "ConvTranspose":
        return math.prod(first) * math.prod(shapes[node.input[1]][1:])
    if node.op_type == "Einsum":
        equation = attribute(node, "equation", b"").decode().replace(" ", "")
        terms, _, kept = equation.partition("->")
        before, _, after = terms.split(",")[0].partition("...")
        lengths = dict(zip(before, first, strict=False))
        lengths |= dict(zip(after[::-1], first[::-1], strict=False))
        return result * math.prod(n for letter, n in lengths.items() if letter not in kept)
    return result * first[0 if attribute(node, "transA", 0) else -1]
