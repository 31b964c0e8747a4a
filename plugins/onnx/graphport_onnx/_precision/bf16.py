"""BF16, as FP32 layers whose inputs, weights and results are rounded.

ONNX allows BF16 in few operators before opset 22, and CPU runtimes have hardly any. So the graph
has casts around each reduced layer, as INT8 has Q/DQ, and a backend fuses them into the layer.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import onnx
from onnx import TensorProto

from graphport.plugin import Tensors
from graphport_onnx._precision.fp16 import Fp16, Fp16Positions, cast
from graphport_onnx._precision.network import pruned


class Bf16(Fp16):
    element = TensorProto.BFLOAT16
    suffix = "bf16"

    def _out_of_range(
        self, able: Mapping[str, Fp16Positions], batches: Sequence[Tensors]
    ) -> dict[str, str]:
        return {}  # it has the range of FP32

    def build(self, method: str, floats: Collection[str]) -> onnx.ModelProto:
        graph = super().build(method, floats)
        casts = {}
        for node in graph.graph.node:
            if node.op_type == "Cast":
                continue
            for place, name in enumerate(node.input):
                if name.endswith("/bf16"):
                    node.input[place] = wide = f"{name}/widened"
                    casts[wide] = cast(name, wide, TensorProto.FLOAT)
            for place, name in enumerate(node.output):
                if name.endswith("/bf16"):
                    node.output[place] = f"{name}/exact"
                    casts[name] = cast(node.output[place], name, self.element)
        graph.graph.node.extend(casts.values())
        return pruned(graph)
