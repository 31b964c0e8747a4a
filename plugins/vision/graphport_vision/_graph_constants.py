"""Reading a graph's weights, at whatever precision they are stored."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from graphport_vision._image_model import Array


def constant_of(value: ir.Value | None) -> Array | None:
    """The float32 values that a tensor stands for. None if they depend on an input."""
    if value is None:
        return None
    if (tensor := ir.convenience.get_const_tensor(value)) is not None:
        return np.asarray(tensor.numpy(), np.float32)
    node = value.producer()
    if node is None or node.op_type not in ("Cast", "Identity", "DequantizeLinear"):
        return None
    given = [constant_of(each) for each in node.inputs if each is not None]
    arrays = [each for each in given if each is not None]
    if len(arrays) < len(given):
        return None
    if node.op_type != "DequantizeLinear":
        return arrays[0]
    levels, scale, zero = (*arrays, np.zeros((), np.float32))[:3]
    axis = node.attributes.get_int("axis", 1) % max(levels.ndim, 1)
    shape = [-1 if place == axis else 1 for place in range(levels.ndim)]
    return np.asarray((levels - zero.reshape(shape)) * scale.reshape(shape), np.float32)
