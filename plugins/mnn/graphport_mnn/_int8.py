"""INT8 as MNN takes it: a float graph, and scales. It reads Q/DQ into a file that does not run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from graphport_onnx.dequantizing import Int8Layer, Rounding, without_rounding

#: MNN passes no scale on through these.
_ARITHMETIC = {"Add", "Conv", "Div", "Mul", "Sigmoid", "Sub"}


def with_scales(graph: onnx.ModelProto) -> tuple[onnx.ModelProto, dict[str, Any]]:
    """The float form of a ``graph`` with Q/DQ nodes, and its compression parameters."""
    graph, layers = without_rounding(graph)
    editable = ir.from_proto(graph)
    values = ir.convenience.create_value_mapping(editable.graph)
    results = {values[layer.output] for layer in layers}
    for result in (values[layer.output] for layer in layers):
        conv = result.producer()
        conv = conv.predecessors()[0] if conv and conv.op_type == "Relu" else conv
        assert conv and conv.inputs[0]  # noqa: PT018
        maker = conv.inputs[0].producer()
        if maker and maker.op_type not in _ARITHMETIC and conv.inputs[0] not in results:
            _fence(editable.graph, conv, 0)
        for reader, place in list(result.uses()):
            if reader.op_type == "Concat":
                _fence(editable.graph, reader, place)
    return ir.to_proto(editable), _scales(layers)


def _fence(graph: ir.Graph, reader: ir.Node, place: int) -> None:
    """Put a step that changes nothing before that input.

    MNN hands a tensor's scale on through pools, copies and ReLU, both ways. A mean's narrow range
    would then clip the map that it is the mean of.
    """
    name = f"{reader.outputs[0].name}/fence_{place}"
    lowest = ir.Value(name=f"{name}/lowest", const_value=ir.tensor(np.array([-3e38], "f4")))
    graph.register_initializer(lowest)
    fence = ir.node("Max", [reader.inputs[place], lowest], outputs=[ir.Value(name=name)])
    graph.insert_before(reader, fence)
    reader.replace_input_with(place, fence.outputs[0])


def _scales(layers: Sequence[Int8Layer]) -> dict[str, Any]:
    """In the form of MNN's compression parameters, which know a layer by its output."""

    def tensor(name: str, rounding: Rounding | None) -> list[dict[str, Any]]:
        assert rounding
        return [{"name": name, "scales": [rounding.scale], "zero_point": rounding.zero}]

    entries = [
        {
            "input": tensor("", layer.before),
            "weight": [{"name": "", "scales": layer.scales.tolist()}],
            "output": tensor(layer.output, layer.after),
        }
        for layer in layers
    ]
    return {"version": "0.0.0", "algo": [{"type": "QUANTIZE", "quant_params": {"layer": entries}}]}
