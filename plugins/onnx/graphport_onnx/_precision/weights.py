"""Rewriting a layer's weights ahead of rounding, so that the rounding does less harm."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from graphport_onnx._precision.network import Network, attribute


def is_depthwise(network: Network, node: onnx.NodeProto) -> bool:
    weights = network.constants.get(node.input[1]) if node.op_type == "Conv" else None
    return weights is not None and weights.dims[1] == 1 and attribute(node, "group", 1) > 1


def per_channel(values: NDArray[Any], rank: int) -> NDArray[Any]:
    """Laid along the first of so many axes."""
    return values.reshape(-1, *[1] * (rank - 1))


def for_scaled_input(weights: NDArray[Any], spans: NDArray[Any]) -> NDArray[Any]:
    """A depthwise layer's weights, once each channel of its input is divided by its span."""
    return np.asarray(weights * per_channel(spans.repeat(len(weights) // len(spans)), weights.ndim))


def mean_shift(weights: NDArray[Any], means: NDArray[Any], levels: int) -> NDArray[Any]:
    """By how much rounding a convolution's weights moves each output channel's mean."""
    rows = weights.reshape(*weights.shape[:2], -1)
    step = np.abs(rows).max((1, 2), keepdims=True) / levels
    errors = (np.round(rows / np.maximum(step, 1e-30)) * step - rows).sum(2)
    groups = means.reshape(-1, 1, rows.shape[1])
    return np.ravel((errors.reshape(len(groups), -1, rows.shape[1]) * groups).sum(2))
