"""Rewriting a layer's weights ahead of rounding, so that the rounding does less harm."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from graphport_onnx._precision.network import Network, attribute


def scaled(name: str) -> str:
    """The name of a tensor once each channel is divided by its own span."""
    return f"{name}/equalized"


def is_depthwise(network: Network, node: onnx.NodeProto) -> bool:
    weights = network.constants.get(node.input[1]) if node.op_type == "Conv" else None
    return weights is not None and weights.dims[1] == 1 and attribute(node, "group", 1) > 1


class Rewrite:
    """A copy of the network that computes the same, but for the corrected biases."""

    def __init__(self, network: Network, spans: Mapping[str, NDArray[Any]]) -> None:
        self.graph = onnx.ModelProto()
        self.graph.CopyFrom(network.graph)
        self._network = network
        self._spans = spans
        self._nodes = {node.name: node for node in self.graph.graph.node}
        self._scaled: set[str] = set()

    def layer(self, name: str, means: NDArray[Any] | None, last: str | None, levels: int) -> None:
        """Give a layer constants of its own. Call it in the network's order.

        ``means`` are those of a convolution's input channels. ``last`` names the node whose
        output is equalized: the layer itself, or its ReLU. Weights round to at most ``levels``.
        """
        node, constants = self._nodes[name], self._network.constants
        own = {
            place: numpy_helper.to_array(constants[each])
            for place, each in enumerate(node.input)
            if each in constants
        }
        if means is not None:
            column = (-1, *[1] * (own[1].ndim - 1))
            source = node.input[0]
            if source in self._spans and is_depthwise(self._network, node):
                spans = self._spans[source]
                own[1] = own[1] * spans.repeat(len(own[1]) // len(spans)).reshape(column)
                means, node.input[0] = means / spans, scaled(source)
                if source not in self._scaled:
                    self._multiply(source, 1 / spans.reshape(column[:-1]), scaled(source))
                    self._scaled.add(source)
            if 2 in own:
                own[2] = own[2] - _shift(own[1], means, levels)
            if last:
                result = self._nodes[last].output[0]
                spans = self._spans[result]
                own[1] = own[1] / spans.reshape(column)
                if 2 in own:
                    own[2] = own[2] / spans
                self._nodes[last].output[0] = scaled(result)
                self._multiply(scaled(result), spans.reshape(column[:-1]), result)
                self._scaled.add(result)
        for place, values in own.items():
            node.input[place] = self._constant(values, f"{name}/constant_{place}")

    def _constant(self, values: NDArray[Any], name: str) -> str:
        array = values.astype(np.float32, copy=False)
        self.graph.graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def _multiply(self, source: str, factors: NDArray[Any], result: str) -> None:
        inputs = [source, self._constant(factors, f"{result}/factors")]
        self.graph.graph.node.append(helper.make_node("Mul", inputs, [result], f"{result}/Mul"))


def _shift(weights: NDArray[Any], means: NDArray[Any], levels: int) -> NDArray[Any]:
    """By how much rounding a convolution's weights moves each output channel's mean."""
    rows = weights.reshape(*weights.shape[:2], -1)
    step = np.abs(rows).max((1, 2), keepdims=True) / levels
    errors = (np.round(rows / np.maximum(step, 1e-30)) * step - rows).sum(2)
    groups = means.reshape(-1, 1, rows.shape[1])
    return np.ravel((errors.reshape(len(groups), -1, rows.shape[1]) * groups).sum(2))
