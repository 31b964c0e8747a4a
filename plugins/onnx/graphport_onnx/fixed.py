"""A graph with fixed shapes, in the plain form that a backend's converter wants to read."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray
from onnx import helper, numpy_helper, version_converter
from onnx_ir.passes.common import InlinePass, RemoveUnusedNodesPass

from graphport.graphs import input_specs, opset_of
from graphport.plugin import RequestError, TensorSpec
from graphport_onnx._runtime import SourceRunner, reads

__all__ = ["FixedGraph", "Node", "Quantized", "unsupported", "with_float_inputs"]

_OLDEST_OPSET = 13
_RESHAPING = {"Dropout", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}
_WINDOWED = {"AveragePool", "Conv", "ConvTranspose", "MaxPool"}


@dataclass(frozen=True)
class Node:
    """An operator. Its ``attributes`` hold ONNX's defaults too, and its axes count from 0."""

    op: str
    name: str
    #: "" for an optional input that is left out.
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any] = field(default_factory=dict)

    def input(self, place: int) -> str:
        """The input at that ``place``, or "" if there is none."""
        return self.inputs[place] if place < len(self.inputs) else ""


@dataclass(frozen=True)
class Quantized:
    """A tensor of ``integers`` that stands for ``(integers - zero) * scale``."""

    integers: str
    scale: NDArray[Any]
    zero: NDArray[Any]
    #: Along which each channel has its own scale. None if there is one for all.
    axis: int | None


def unsupported(runtime: str, what: str) -> RequestError:
    """The error for a graph in which ``runtime`` lacks ``what``."""
    return RequestError(
        f"The converter for {runtime} cannot take {what}.",
        "Choose another backend, or change that part of the network.",
    )


def with_float_inputs(path: Path) -> onnx.ModelProto:
    """The graph at ``path`` with floats in place of bytes, and with all of its shapes declared."""
    model = onnx.load(path)
    for value in model.graph.input:
        if value.type.tensor_type.elem_type == onnx.TensorProto.UINT8:
            value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
            model.graph.ClearField("value_info")
    return onnx.shape_inference.infer_shapes(model, data_prop=True)


class FixedGraph:
    """The ONNX file at ``path``, with its constants folded and each tensor's shape known.

    Dynamic axes get the ``lengths`` of their names. With ``outputs``, it ends at those tensors.

    Operators that do the same have one form:

    - All that only changes a shape is a ``Reshape`` with one input.
    - ``Slice`` and ``Split`` are ``Slice``, with one input and Python's ``slices`` for each axis.
    - Reductions have ``axes``. Global pools are reductions.
    - Convolutions and pools have ``kernel_shape``, ``strides``, ``dilations`` and ``pads``.
    """

    def __init__(
        self, path: Path, lengths: Mapping[str, int] | None = None, outputs: Sequence[str] = ()
    ) -> None:
        model = onnx.load(path)
        if outputs:
            model.graph.ClearField("output")
            model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
        model = _inlined(model)
        self.constants: dict[str, NDArray[Any]] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, np.dtype[Any]] = {}
        self.inputs = tuple(
            spec.model_copy(update={"shape": spec.shape_at(lengths or {})})
            for spec in input_specs(model)
        )
        computed = self._fold(model)
        self.outputs = tuple(
            TensorSpec(name=name, dtype=self.dtypes[name].name, shape=self.shapes[name])
            for name in (value.name for value in model.graph.output)
        )
        opset = opset_of(model)
        self.nodes = [plain for each in computed for plain in self._plain(_node(each, opset))]
        self.makers = {name: node for node in self.nodes for name in node.outputs}
        self.readers: dict[str, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for name in dict.fromkeys(node.inputs):
                self.readers[name].append(node)

    def require(self, runtime: str, operators: Collection[str]) -> None:
        """Refuse, by name, each operator that is not among those of the ``runtime``."""
        lacking = {node.op: node.name for node in reversed(self.nodes) if node.op not in operators}
        if lacking:
            listed = ", ".join(f"{op} (node {name!r})" for op, name in sorted(lacking.items()))
            raise unsupported(runtime, f"these operators: {listed}")

    def sole_reader(self, name: str) -> Node | None:
        """The node that reads the tensor of that ``name``, if nothing else needs the tensor."""
        readers = self.readers[name]
        delivered = any(spec.name == name for spec in self.outputs)
        return readers[0] if len(readers) == 1 and not delivered else None

    def quantization(self, node: Node) -> Quantized:
        """The integer side of a ``node`` that is QuantizeLinear or DequantizeLinear."""
        integers = node.outputs[0] if node.op == "QuantizeLinear" else node.inputs[0]
        scale = self.constants[node.inputs[1]]
        zero = self.constants.get(node.input(2), np.zeros(scale.shape, self.dtypes[integers]))
        return Quantized(integers, scale, zero, node.attributes["axis"] if scale.ndim else None)

    def dequantized(self, name: str) -> Quantized | None:
        """The integers that the tensor of that ``name`` is made from, if it is."""
        node = self.makers.get(name)
        return self.quantization(node) if node and node.op == "DequantizeLinear" else None

    def _fold(self, model: onnx.ModelProto) -> list[onnx.NodeProto]:
        """One run gives the constants and the shapes. Returns the nodes that are left."""
        body = model.graph
        self.constants |= {each.name: numpy_helper.to_array(each) for each in body.initializer}
        varying, computed = {spec.name for spec in self.inputs}, []
        for node in body.node:
            # Quantized weights stay integers.
            follows = not varying.isdisjoint(reads(node)) or node.op_type == "DequantizeLinear"
            if follows and node.op_type not in ("Shape", "Size"):
                varying.update(filter(None, node.output))
                computed.append(node)
        needed = {value.name for value in body.output}
        for node in reversed(computed):
            if not needed.isdisjoint(node.output):
                needed.update(reads(node))
        computed = [node for node in computed if not needed.isdisjoint(node.output)]
        folded = sorted(needed - varying - self.constants.keys())
        # The first value alone shows the type, and takes no memory.
        for number, name in enumerate(tensors := sorted(varying)):
            flat, first, shape = (f"fixed/{number}/{part}" for part in ("flat", "first", "shape"))
            body.node.append(helper.make_node("Shape", [name], [shape]))
            body.node.append(helper.make_node("Reshape", [name, "fixed/flat"], [flat]))
            body.node.append(helper.make_node("Slice", [flat, "fixed/0", "fixed/1"], [first]))
        for name, value in (("flat", -1), ("0", 0), ("1", 1)):
            body.initializer.append(
                numpy_helper.from_array(np.array([value], "i8"), f"fixed/{name}")
            )
        taps = (f"fixed/{n}/{part}" for n in range(len(tensors)) for part in ("first", "shape"))
        outputs = list(body.output)
        body.ClearField("output")
        body.output.extend(onnx.ValueInfoProto(name=name) for name in (*folded, *taps))
        zeros = {spec.name: np.zeros(spec.shape_at({}), spec.dtype) for spec in self.inputs}
        seen = SourceRunner(model)(zeros)
        body.ClearField("output")
        body.output.extend(outputs)
        self.constants |= {name: seen[name] for name in folded}
        for name, array in self.constants.items():
            self.shapes[name], self.dtypes[name] = array.shape, array.dtype
        for number, name in enumerate(tensors):
            self.shapes[name] = tuple(seen[f"fixed/{number}/shape"].tolist())
            self.dtypes[name] = seen[f"fixed/{number}/first"].dtype
        return computed

    def _plain(self, node: Node) -> Iterator[Node]:
        shape, given = self.shapes[node.inputs[0]], node.attributes
        if isinstance(given.get("axis"), int) and shape:
            given["axis"] %= len(shape)
        alone = replace(node, inputs=node.inputs[:1])
        operands = [self.constants.get(name) for name in node.inputs]
        known = all(name in self.constants for name in filter(None, node.inputs[1:]))
        if node.op in _RESHAPING or (node.op == "Sum" and len(node.inputs) == 1):
            yield replace(alone, op="Reshape", outputs=node.outputs[:1], attributes={})
        elif node.op == "Split":
            start, before = 0, [slice(0, length, 1) for length in shape]
            for name in node.outputs:
                end = start + self.shapes[name][given["axis"]]
                before[given["axis"]], start = slice(start, end, 1), end
                yield Node("Slice", node.name, alone.inputs, (name,), {"slices": tuple(before)})
        elif node.op == "Slice" and known:
            yield replace(alone, attributes={"slices": _slices(shape, *operands[1:])})
        elif node.op == "Slice":
            yield replace(node, op="Slice with computed bounds")
        elif node.op in ("GlobalAveragePool", "GlobalMaxPool"):
            op = "ReduceMax" if "Max" in node.op else "ReduceMean"
            axes = tuple(range(2, len(shape)))
            yield replace(node, op=op, attributes={"axes": axes, "keepdims": 1})
        elif node.op.startswith("Reduce"):
            listed: Any = given.get("axes", operands[1] if node.input(1) else ())
            every = () if given.get("noop_with_empty_axes") else range(len(shape))
            given["axes"] = tuple(sorted(int(axis) % len(shape) for axis in listed)) or (*every,)
            yield alone
        else:
            if node.op in _WINDOWED:
                given |= self._window(node)
            if node.op == "Transpose":
                given.setdefault("perm", tuple(reversed(range(len(shape)))))
            yield node

    def _window(self, node: Node) -> dict[str, tuple[int, ...]]:
        given, before = node.attributes, self.shapes[node.inputs[0]][2:]
        after, ones = self.shapes[node.outputs[0]][2:], (1,) * len(before)
        kernel = given.get("kernel_shape") or self.shapes[node.inputs[1]][2:]
        strides, dilations = given.get("strides", ones), given.get("dilations", ones)
        pads = given.get("pads", (0,) * 2 * len(before))
        if given["auto_pad"].startswith("SAME") or "output_shape" in given:
            large, small = (after, before) if node.op == "ConvTranspose" else (before, after)
            spans = np.multiply(np.subtract(kernel, 1), dilations) + 1
            total = np.multiply(np.subtract(small, 1), strides) + spans - large
            total = np.maximum(total + given.get("output_padding", 0), 0)
            first = total // 2 if given["auto_pad"] == "SAME_UPPER" else total - total // 2
            pads = (*first.tolist(), *(total - first).tolist())
        return {"kernel_shape": kernel, "strides": strides, "dilations": dilations, "pads": pads}


def _inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    editable = ir.from_proto(model)
    for step in (InlinePass(), RemoveUnusedNodesPass()):
        step(editable)
    model = ir.to_proto(editable)
    if opset_of(model) < _OLDEST_OPSET:
        model = version_converter.convert_version(model, _OLDEST_OPSET)
    return model


def _node(proto: onnx.NodeProto, opset: int) -> Node:
    op, defaults = ":".join(filter(None, (proto.domain, proto.op_type))), []
    if not proto.domain:
        declared = onnx.defs.get_schema(op, opset).attributes.values()
        defaults = [each.default_value for each in declared if each.default_value.name]
    attributes = {}
    for each in (*defaults, *proto.attribute):
        value = helper.get_attribute_value(each)
        value = value.decode() if isinstance(value, bytes) else value
        attributes[each.name] = tuple(value) if isinstance(value, list) else value
    return Node(op, proto.name or proto.output[0], (*proto.input,), (*proto.output,), attributes)


def _slices(
    shape: tuple[int, ...], starts: Any, ends: Any, axes: Any = None, steps: Any = None
) -> tuple[slice, ...]:
    slices = [slice(0, length, 1) for length in shape]
    for place, axis in enumerate(range(len(starts)) if axes is None else axes.tolist()):
        step = 1 if steps is None else int(steps[place])
        start, stop, _ = slice(int(starts[place]), int(ends[place]), step).indices(shape[axis])
        slices[axis] = slice(start, stop if stop >= 0 else None, step)
    return tuple(slices)
