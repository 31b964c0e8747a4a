"""Reading a graph as TensorRT will, to refuse before a long build what it cannot take."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property

import onnx
from onnx import TensorProto

from graphport.graphs import all_nodes, input_specs, output_specs
from graphport.plugin import RequestError, UnavailableError
from graphport_tensorrt._target import MAX_TOP_K, Target

_STANDARD_DOMAINS = ("", "ai.onnx")


def _named(node: onnx.NodeProto) -> str:
    kind = f"{node.domain}::{node.op_type}" if node.domain else node.op_type
    return f"The node {node.name or node.output[0]!r} ({kind})"


class Graph:
    """An ONNX graph, with the checks and facts that a build needs."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = model
        self.inputs, self.outputs = input_specs(model), output_specs(model)
        local = {(function.domain, function.name) for function in model.functions}
        self._nodes = [n for n in all_nodes(model) if (n.domain, n.op_type) not in local]
        self._constants = {tensor.name: tensor for tensor in model.graph.initializer} | {
            node.output[0]: node.attribute[0].t
            for node in self._nodes
            if node.op_type == "Constant" and node.attribute[0].name == "value"
        }

    @cached_property
    def reduced(self) -> list[str]:
        """The precisions beside FP32 that it holds, whoever put them there."""
        types = {tensor.data_type for tensor in self._constants.values()}
        types |= {
            a.i for n in self._nodes if n.op_type == "Cast" for a in n.attribute if a.name == "to"
        }
        half = TensorProto.FLOAT16 in types or any(s.dtype == "float16" for s in self.inputs)
        quantized = any(node.op_type == "DequantizeLinear" for node in self._nodes)
        return ["fp16"] * half + ["int8"] * quantized

    @property
    def wide_outputs(self) -> dict[str, str]:
        """The types of the outputs that an engine may give in 32 bits."""
        return {spec.name: spec.dtype for spec in self.outputs if spec.dtype.endswith("64")}

    @property
    def plugin_nodes(self) -> list[onnx.NodeProto]:
        return [
            node
            for node in self._nodes
            if node.domain not in _STANDARD_DOMAINS or not onnx.defs.has(node.op_type)
        ]

    def float_nodes(self) -> Iterator[str]:
        """The names of the nodes that compute in FP32."""
        for node in self._model.graph.node:
            kind = self._types.get(node.output[0])
            passes_on = node.op_type in ("Cast", "Constant", "Identity", "DequantizeLinear")
            if node.name and kind and kind.elem_type == TensorProto.FLOAT and not passes_on:
                yield node.name

    def check(self, target: Target, lacks: Callable[[str], bool]) -> None:
        plugins = {node.op_type for node in self.plugin_nodes}
        for node in self._nodes:
            if node.op_type in target.data_dependent:
                raise RequestError(
                    f"{_named(node)} has a shape that depends on the data, "
                    f"which {target} cannot build.",
                    "Convert the checkpoint itself, whose NMS is then made of plain operators, "
                    "or use the standard TensorRT.",
                )
            if node.op_type not in plugins and lacks(node.op_type):
                raise RequestError(
                    f"{_named(node)} is an operator that {target} does not have.",
                    "Try another --opset or --exporter, or a later TensorRT.",
                )
            if node.op_type == "TopK":
                self._check_top_k(node, target)

    def check_plugins(self, target: Target, has_plugin: Callable[[str], bool]) -> None:
        for node in self.plugin_nodes:
            if not has_plugin(node.op_type):
                ours = node.op_type == "EfficientNMS_TRT"
                whose = "mmdeploy's" if node.domain in ("mmdeploy", "mmcv") else "its"
                raise UnavailableError(
                    f"{_named(node)} needs a plugin that {target} does not have.",
                    "Convert the checkpoint without it: NMS can be made of standard operators."
                    if ours
                    else f"Give {whose} compiled library with --tensorrt-plugin FILE. Or convert "
                    "the checkpoint itself, which needs standard operators only.",
                )

    @cached_property
    def _types(self) -> dict[str, onnx.TypeProto.Tensor]:
        graph = onnx.shape_inference.infer_shapes(self._model).graph
        return {
            v.name: v.type.tensor_type for v in (*graph.input, *graph.value_info, *graph.output)
        }

    def _check_top_k(self, node: onnx.NodeProto, target: Target) -> None:
        attributes = {attribute.name: attribute.i for attribute in node.attribute}
        k = attributes.get("k", 0)
        if len(node.input) > 1 and node.input[1] in self._constants:
            k = int(onnx.numpy_helper.to_array(self._constants[node.input[1]]).item())
        if k > MAX_TOP_K:
            raise RequestError(
                f"{_named(node)} takes the best {k}, and {target} can take {MAX_TOP_K}.",
                "Export with a lower limit (pre_top_k, nms_pre), or convert the checkpoint itself.",
            )
        kind = self._types.get(node.input[0])
        dims = kind.shape.dim if kind else []
        if dims and 0 < (length := dims[attributes.get("axis", -1)].dim_value) < k:
            raise RequestError(
                f"{_named(node)} takes the best {k} of {length} values.",
                "Export with a lower limit, or use a larger input.",
            )
