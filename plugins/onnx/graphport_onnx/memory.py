"""Refusing a conversion that cannot fit in this machine's memory, before its network runs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import psutil

from graphport.graphs import declare, outline
from graphport.plugin import Plan, RequestError, TensorSpec

__all__ = ["graph_activations", "graph_weights", "require_memory"]

#: The source holds the weights, and so do the graph and the runtime that is checked.
_COPIES_OF_THE_WEIGHTS = 3
#: Few networks hold more than this many times their input, so smaller inputs need no estimate.
_MOST_GROWTH = 1000
#: Runtimes need buffers of their own, so advice leaves room for this many times the activations.
_HEADROOM = 3
_STRIDE, _GB = 32, 1e9
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def require_memory(
    plan: Plan, weights: int, activations: Callable[[Sequence[TensorSpec]], int]
) -> None:
    """Raise ``RequestError`` if the least that verification needs is more than the machine has.

    Args:
        plan: Its usual lengths are the ones that must fit.
        weights: The bytes of the network's weights.
        activations: For inputs of fixed shapes, the most bytes that the network holds at once.
    """
    memory, held = _memory(), _COPIES_OF_THE_WEIGHTS * weights
    has = f"This machine has {memory / _GB:,.1f} GB"
    if held >= memory:
        raise RequestError(
            f"The weights take {weights / _GB:,.1f} GB, so the conversion needs at least "
            f"{held / _GB:,.1f} GB of memory. {has}.",
            "Convert it on a machine with more memory.",
        )
    inputs = _usual_inputs(plan)
    fed = sum(math.prod(s.shape_at({})) * np.dtype(s.dtype).itemsize for s in inputs)
    if held + _MOST_GROWTH * fed > memory and held + (peak := activations(inputs)) > memory:
        advice = _what_fits(plan, inputs[0].shape_at({}), (memory - held) / (_HEADROOM * peak))
        raise RequestError(
            f"With the input {inputs[0]}, the conversion needs at least "
            f"{(held + peak) / _GB:,.1f} GB of memory. {has}.",
            f"{advice}, or convert it on a machine with more memory.",
        )


def _memory() -> int:
    limits = [psutil.virtual_memory().total + psutil.swap_memory().total]
    for file in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # it says "max" where there is none
            limits.append(int(Path(file).read_bytes()))
    return int(min(limits))


def _usual_inputs(plan: Plan) -> list[TensorSpec]:
    lengths = {name: axis.traced for name, axis in plan.axes.items()}
    batch = plan.inputs[0].shape[0] if plan.batch else None
    if plan.batch and plan.short_axes and isinstance(batch, str):  # batches are tried when small
        lengths[batch] = plan.batch.low
    return [spec.model_copy(update={"shape": spec.shape_at(lengths)}) for spec in plan.inputs]


def _what_fits(plan: Plan, shape: Sequence[int], share: float) -> str:
    """The options for an input that is only that ``share`` of ``shape``."""
    batch = shape[0] if plan.batch else 1
    if batch * share >= 1:
        return f"Give --batch {int(batch * share)}"
    if not (len(shape) == 4 and "size" in plan.settings):
        return "Give smaller input shapes"
    scale = math.sqrt(batch * share)
    size = "x".join(str(max(int(side * scale) // _STRIDE, 1) * _STRIDE) for side in shape[2:])
    return f"Give --size {size}" + " --batch 1" * (batch > 1)


def graph_weights(graph: onnx.ModelProto) -> int:
    """For ``require_memory``: the bytes of the initializers of ``graph``."""
    return sum(_bytes(tensor.dims, tensor.data_type) for tensor in graph.graph.initializer)


def _bytes(shape: Sequence[int], kind: int) -> int:
    return math.prod(shape) * onnx.helper.tensor_dtype_to_np_dtype(kind).itemsize if kind else 0


def graph_activations(graph: onnx.ModelProto, inputs: Sequence[TensorSpec]) -> int:
    """For ``require_memory``: the bytes of the largest tensor of ``graph``, with ``inputs``.

    A runtime may fuse nodes and work in place, so no more than that is certain.
    """
    light = outline(graph)
    light.graph.ClearField("value_info")
    for value in light.graph.output:
        value.ClearField("type")
    declare(light, inputs)
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        light = onnx.shape_inference.infer_shapes(light, data_prop=True)
    kinds = (value.type.tensor_type for value in (*light.graph.value_info, *light.graph.output))
    sizes = (_bytes([dim.dim_value for dim in kind.shape.dim], kind.elem_type) for kind in kinds)
    return max(sizes, default=0)
