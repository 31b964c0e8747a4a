"""FP16 with float32 inputs and outputs.

ONNX Runtime's converter is not used: between two layers that it is told to leave in FP32 it still
casts to FP16 and back, which is the very overflow that they were left alone for.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir
from onnx import TensorProto, helper, numpy_helper

from graphport.graphs import opset_of
from graphport.plugin import Conversion, Tensors
from graphport_onnx._precision.network import Network, pruned

# Other inputs will go further than those that were seen, so a quarter of the range is trusted.
_LARGEST = float(np.finfo(np.float16).max) / 4
_SMALLEST = float(np.finfo(np.float16).smallest_normal)
#: They count, rank or address, for which eleven bits are too few.
_EXACT = frozenset(
    {"Ceil", "CumSum", "DeformConv", "Floor", "GridSample", "Mod", "Range", "RoiAlign", "Round"}
    | {"TopK", "Unique"}
)
#: They square their input inside, where no tensor shows it.
_SQUARING = frozenset(
    {"GroupNormalization", "InstanceNormalization", "LayerNormalization", "LpNormalization", "LRN"}
    | {"MeanVarianceNormalization", "RMSNormalization", "ReduceL2"}
)


@dataclass(frozen=True)
class Fp16Positions:
    """The places among a node's inputs and outputs that change their type."""

    inputs: Sequence[int]
    outputs: Sequence[int]


class Fp16:
    methods = ("cast",)
    #: The 16-bit type, and how the names of its tensors end.
    element: int = TensorProto.FLOAT16
    suffix = "fp16"

    def __init__(
        self, graph: onnx.ModelProto, conversion: Conversion, batches: Sequence[Tensors]
    ) -> None:
        self._network = network = Network(graph)
        able = _fp16_capable(network)
        self.pinned = self._out_of_range(able, batches)
        self.pinned |= network.user_float_layers(conversion)
        formless = (name for name in network.heavy if name not in able)
        self.pinned |= dict.fromkeys(formless, f"has no {self.suffix.upper()} form")
        leading = network.before_heavy()
        self._halved = {
            name: places
            for name, places in able.items()
            if name in network.heavy
            or not network.heavy
            or leading.intersection(network.nodes[name].output)
        }
        work = network.work(network.shapes(batches[0]))
        self.layers = {name: work.get(name, 0) for name in (*self._halved, *self.pinned)}

    def _out_of_range(
        self, able: Mapping[str, Fp16Positions], batches: Sequence[Tensors]
    ) -> dict[str, str]:
        peaks = _peaks(self._network, able, batches)
        risks = {
            name: _overflow_risk(self._network.nodes[name], able[name], peaks) for name in able
        }
        return {name: risk for name, risk in risks.items() if risk}

    def build(self, method: str, floats: Collection[str]) -> onnx.ModelProto:
        graph = onnx.ModelProto()
        graph.CopyFrom(self._network.graph)
        left = {*floats, *self.pinned}
        outputs = {value.name for value in graph.graph.output}
        halves: dict[str, str] = {}
        casts = []

        def half(name: str) -> str:
            if name not in halves:
                halves[name] = f"{name}/{self.suffix}"
                if constant := self._network.constants.get(name):
                    values = numpy_helper.to_array(constant)
                    values = values.astype(ir.DataType(self.element).numpy())
                    tensor = ir.Tensor(values, name=halves[name])
                    graph.graph.initializer.append(ir.to_proto(tensor))
                else:
                    casts.append(cast(name, halves[name], self.element))
            return halves[name]

        for node in graph.graph.node:
            if node.op_type == "Shape":
                node.input[0] = halves.get(node.input[0], node.input[0])
            if node.name in left or node.name not in self._halved:
                continue
            for place in self._halved[node.name].inputs:
                node.input[place] = half(node.input[place])
            for place in self._halved[node.name].outputs:
                name = node.output[place]
                if name in outputs:  # later nodes read it, so that it stays once it is no output
                    node.output[place] = f"{name}/own/{self.suffix}"
                else:
                    node.output[place] = halves[name] = f"{name}/{self.suffix}"
                casts.append(cast(node.output[place], name, TensorProto.FLOAT))
        graph.graph.node.extend(casts)
        return pruned(graph)


def emulate(source: onnx.ModelProto) -> onnx.ModelProto:
    """FP32 throughout, with each FP16 tensor rounded. On a CPU, runtimes skip that rounding."""
    graph = onnx.ModelProto()
    graph.CopyFrom(source)
    graph.graph.ClearField("value_info")
    for tensor in graph.graph.initializer:
        if tensor.data_type == TensorProto.FLOAT16:
            values = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    casts = []
    for node in graph.graph.node:
        for place, name in enumerate(node.output):
            if name.endswith("/fp16"):
                node.output[place] = f"{name}/exact"
                casts.append(cast(node.output[place], f"{name}/rounded", TensorProto.FLOAT16))
                casts.append(cast(f"{name}/rounded", name, TensorProto.FLOAT))
                if node.op_type == "Cast":
                    node.CopyFrom(helper.make_node("Identity", node.input, node.output))
    graph.graph.node.extend(casts)
    return pruned(graph)


def cast(source: str, result: str, element: int) -> onnx.NodeProto:
    return helper.make_node("Cast", [source], [result], f"{result}/cast", to=element)


def _fp16_capable(network: Network) -> dict[str, Fp16Positions]:
    """The nodes that work on the input's values, not on its shape, and have an FP16 form."""
    live = {value.name for value in network.graph.graph.input}
    able = {}
    for name, node in network.nodes.items():
        if node.op_type in ("Shape", "Size") or not live.intersection(node.input):
            continue
        live.update(filter(None, node.output))
        if places := _fp16_positions(network, node):
            able[name] = places
    return able


def _fp16_positions(network: Network, node: onnx.NodeProto) -> Fp16Positions | None:
    if node.domain or node.op_type in _EXACT or any(a.HasField("g") for a in node.attribute):
        return None
    schema = onnx.defs.get_schema(node.op_type, opset_of(network.graph))
    allowing = {
        each.type_param_str
        for each in schema.type_constraints
        if "tensor(float16)" in each.allowed_type_strs
    }

    def kinds(
        names: Sequence[str], formal: Sequence[onnx.defs.OpSchema.FormalParameter]
    ) -> dict[int, str]:
        return {
            place: formal[min(place, len(formal) - 1)].type_str
            for place, name in enumerate(names)
            if network.is_float(name)
        }

    if not all(network.types.get(name) for name in (*node.input, *node.output) if name):
        return None
    given = node.input[:1] if node.op_type == "Resize" else node.input  # the rest is geometry
    inputs = {
        place: kind for place, kind in kinds(given, schema.inputs).items() if kind in allowing
    }
    outputs = kinds(node.output, schema.outputs)
    if not outputs or not set(outputs.values()) <= set(inputs.values()):
        return None
    return Fp16Positions(list(inputs), list(outputs))


def _tensors(node: onnx.NodeProto, places: Fp16Positions) -> list[str]:
    return [node.input[at] for at in places.inputs] + [node.output[at] for at in places.outputs]


def _peaks(
    network: Network, able: Mapping[str, Fp16Positions], batches: Sequence[Tensors]
) -> dict[str, float]:
    names = dict.fromkeys(t for name in able for t in _tensors(network.nodes[name], able[name]))
    peaks: dict[str, float] = defaultdict(float)
    nodes = []
    for name in names:
        if constant := network.constants.get(name):
            values = np.abs(numpy_helper.to_array(constant))
            peaks[name] = float(values[np.isfinite(values)].max(initial=0))
        else:  # in the graph, so that the tensors need not all be held
            nodes.append(helper.make_node("Abs", [name], [f"{name}/size"]))
            nodes.append(
                helper.make_node("ReduceMax", [f"{name}/size"], [f"{name}/peak"], keepdims=0)
            )
    watched = [name for name in names if name not in network.constants]
    for seen in network.watch(batches, [f"{name}/peak" for name in watched], nodes):
        for name in watched:
            peaks[name] = max(peaks[name], float(seen[f"{name}/peak"]))
    return peaks


def _overflow_risk(
    node: onnx.NodeProto, places: Fp16Positions, peaks: Mapping[str, float]
) -> str | None:
    names = _tensors(node, places)
    largest = max(peaks[name] for name in names)
    if node.op_type in _SQUARING:
        largest = max(largest, peaks[names[0]] ** 2)
    if largest > _LARGEST:
        return f"could overflow: it reaches {largest:.3g}"
    bias = node.input[2:] if node.op_type in ("Conv", "ConvTranspose", "Gemm") else ()
    tiny = [peaks[name] for name in names if name not in bias and 0 < peaks[name] < _SMALLEST]
    return f"would underflow: a tensor stays below {min(tiny):.3g}" if tiny else None
