"""ONNX helpers for exporters, postprocessors and passes."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from graphport._bundle.manifest import METADATA_KEY, Interface, TensorSpec
from graphport._support.messages import RequestError
from graphport._support.onnx_files import read_graph
from graphport._support.weights import add_weights, all_tensors, is_large, outline, write_graph

__all__ = [
    "GraphEditor",
    "add_weights",
    "all_nodes",
    "all_tensors",
    "declare",
    "input_specs",
    "interface_of",
    "is_large",
    "opset_of",
    "outline",
    "output_specs",
    "read_graph",
    "write_graph",
]


def opset_of(graph: onnx.ModelProto) -> int:
    """The version of the standard operator set, or 0 if ``graph`` imports none."""
    return next((o.version for o in graph.opset_import if o.domain in ("", "ai.onnx")), 0)


def all_nodes(graph: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """Every node of ``graph``, those in branches, loops and local functions too."""
    pending = [*graph.graph.node, *(node for f in graph.functions for node in f.node)]
    for node in pending:
        yield node
        for attribute in node.attribute:
            for body in (attribute.g, *attribute.graphs):
                pending.extend(body.node)


def input_specs(graph: onnx.ModelProto) -> tuple[TensorSpec, ...]:
    """The inputs of ``graph`` that are not weights."""
    weights = {tensor.name for tensor in graph.graph.initializer}
    return tuple(_spec(value) for value in graph.graph.input if value.name not in weights)


def interface_of(graph: onnx.ModelProto) -> Interface | None:
    """What a conversion has written into its finished ``graph``. None for any other graph."""
    entries = (entry.value for entry in graph.metadata_props if entry.key == METADATA_KEY)
    return next(map(Interface.model_validate_json, entries), None)


def output_specs(graph: onnx.ModelProto) -> tuple[TensorSpec, ...]:
    """The outputs of ``graph``."""
    return tuple(map(_spec, graph.graph.output))


def _spec(value: onnx.ValueInfoProto) -> TensorSpec:
    tensor = value.type.tensor_type
    if not tensor.elem_type:
        raise RequestError(
            f"The graph's {value.name!r} is not a tensor of a known type.",
            "Export the model with tensors for all inputs and outputs.",
        )
    return TensorSpec(
        name=value.name,
        dtype=onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name,
        shape=tuple(
            d.dim_value if d.dim_value > 0 else d.dim_param or "?" for d in tensor.shape.dim
        ),
        meaning=value.doc_string,
    )


def declare(graph: onnx.ModelProto, specs: Sequence[TensorSpec]) -> None:
    """Write the shapes and meanings of ``specs`` into the inputs and outputs of ``graph``."""
    by_name = {spec.name: spec for spec in specs}
    for value in (*graph.graph.input, *graph.graph.output):
        if spec := by_name.get(value.name):
            element = value.type.tensor_type.elem_type
            typed = onnx.helper.make_tensor_value_info(spec.name, element, spec.shape, spec.meaning)
            value.CopyFrom(typed)


class GraphEditor:
    """Adds nodes, named after ``prefix``, to a copy of ``graph``. Values are onnx-ir's."""

    def __init__(self, graph: onnx.ModelProto, prefix: str) -> None:
        self.opset = opset_of(graph)
        self._model = ir.from_proto(graph)
        self._graph = self._model.graph
        self._tape = ir.tape.Tape(self._graph)
        self._prefix = prefix
        self._count = 0

    def __getitem__(self, name: str) -> ir.Value:
        """The input, initializer or node output of that name."""
        graph = self._graph
        values = chain(graph.inputs, graph.initializers.values(), *(n.outputs for n in graph))
        found = next((value for value in values if value.name == name), None)
        return found or ir.convenience.create_value_mapping(graph)[name]  # which sees into branches

    def constant(
        self, value: Any, dtype: str | None = None, *, name: str | None = None
    ) -> ir.Value:
        """An initializer. Plain integers become int64, and plain floats float32."""
        array = np.asarray(value, dtype=dtype)
        if dtype is None and not isinstance(value, np.ndarray):
            array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        return self._tape.initializer(ir.tensor(array), name or self._fresh("constant"))

    def op(self, operator: str, *inputs: Any, **attributes: Any) -> ir.Value:
        """Add a node with one output. Inputs that are not values become constants."""
        return self.multi_op(operator, 1, *inputs, **attributes)[0]

    def multi_op(
        self, operator: str, count: int, *inputs: Any, **attributes: Any
    ) -> Sequence[ir.Value]:
        """Add a node with ``count`` outputs."""
        values = [v if v is None or isinstance(v, ir.Value) else self.constant(v) for v in inputs]
        name = self._fresh(operator)
        outputs = [ir.Value(name=f"{name}_{index}") for index in range(count)]
        return self._tape.op_multi_out(operator, values, attributes, outputs=outputs, name=name)

    def along(
        self, operator: str, value: ir.Value, axes: Sequence[int], **attributes: Any
    ) -> ir.Value:
        """Squeeze, Unsqueeze or a reduction, whose ``axes`` newer opsets take as an input."""
        moved_in = 13 if operator in ("Squeeze", "Unsqueeze", "ReduceSum") else 18
        if self.opset >= moved_in:
            return self.op(operator, value, list(axes), **attributes)
        return self.op(operator, value, axes=list(axes), **attributes)

    def cast(self, value: ir.Value, dtype: str) -> ir.Value:
        return self.op("Cast", value, to=int(ir.DataType.from_numpy(np.dtype(dtype))))

    def slice(self, value: ir.Value, axis: int, start: int, end: int) -> ir.Value:
        return self.op("Slice", value, [start], [end], [axis])

    def length(self, value: ir.Value, axis: int) -> ir.Value:
        """The length of an axis at run time, as a tensor of one element."""
        return self.op("Gather", self.op("Shape", value), [axis])

    def replace_input(
        self, name: str, spec: TensorSpec, convert: Callable[[ir.Value], ir.Value]
    ) -> ir.Value:
        """Take ``spec`` in place of an input, which ``convert`` computes from it. Returns that."""
        old = self[name]
        new = _typed(ir.Value(), spec)
        converted = convert(new)
        ir.convenience.replace_all_uses_with(old, converted)
        self._graph.inputs[list(self._graph.inputs).index(old)] = new
        return converted

    def set_outputs(self, outputs: Sequence[tuple[ir.Value, TensorSpec]]) -> None:
        """Make these the graph's outputs, named and typed as their specs say."""
        self._graph.outputs.clear()
        self._graph.outputs.extend(_typed(value, spec) for value, spec in outputs)

    def finish(self) -> onnx.ModelProto:
        self._graph.sort()
        RemoveUnusedNodesPass()(self._model)
        return ir.to_proto(self._model)

    def _fresh(self, stem: str) -> str:
        self._count += 1
        return f"{self._prefix}/{stem}_{self._count}"


def _typed(value: ir.Value, spec: TensorSpec) -> ir.Value:
    value.name = spec.name
    value.dtype = ir.DataType.from_numpy(np.dtype(spec.dtype))
    value.shape = ir.Shape(spec.shape)
    value.doc_string = spec.meaning
    return value
