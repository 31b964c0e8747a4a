"""The operators of a ``FixedGraph``, in PyTorch."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import torch
import torch.ao.quantization.fx._decomposed  # registers the quantized_decomposed operators
from torch import Tensor
from torch.nn import functional

from graphport_onnx.fixed import FixedGraph, Node, unsupported
from graphport_onnx.resizing import resampling_of


@dataclass(frozen=True)
class Call:
    """A node, with what is known about it while it is traced."""

    graph: FixedGraph
    node: Node
    runtime: str
    #: Of its first output.
    shape: tuple[int, ...]

    def __getitem__(self, attribute: str) -> Any:
        return self.node.attributes[attribute]

    @property
    def dtype(self) -> torch.dtype:
        return _dtype(self.graph.dtypes[self.node.outputs[0]])

    def constant(self, place: int, default: Any = None) -> Any:
        """An input as Python numbers."""
        name = self.node.input(place)
        self.require(not name or name in self.graph.constants, "computed settings")
        return self.graph.constants[name].tolist() if name else default

    def require(self, holds: object, otherwise: str) -> None:
        if not holds:
            what = f"{self.node.op} with {otherwise} (node {self.node.name!r})"
            raise unsupported(self.runtime, what)


def _dtype(dtype: np.dtype[Any]) -> torch.dtype:
    return torch.from_numpy(np.zeros(0, dtype)).dtype


def _padded(x: Tensor, pads: Sequence[int], mode: str = "constant", value: float = 0) -> Tensor:
    """ONNX lists the starts and then the ends. PyTorch lists pairs, from the last axis."""
    half = len(pads) // 2
    pairs = [n for axis in reversed(range(half)) for n in (pads[axis], pads[half + axis])]
    return functional.pad(x, pairs, mode, value if mode == "constant" else None)


def _own_padding(call: Call, x: Tensor, value: float) -> tuple[Tensor, tuple[int, ...]]:
    """The input, and the padding that is left for the layer, which pads both sides alike."""
    half = len(pads := call["pads"]) // 2
    if pads[:half] == pads[half:]:
        return x, pads[:half]
    return _padded(x, pads, value=value), (0,) * half


def _conv(call: Call, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    x, padding = _own_padding(call, x, 0)
    layer = getattr(functional, f"conv{x.ndim - 2}d")
    return layer(x, weight, bias, call["strides"], padding, call["dilations"], call["group"])


def _conv_transpose(call: Call, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    padding, strides, dilations = call["pads"][: x.ndim - 2], call["strides"], call["dilations"]
    spans = np.multiply(np.subtract(call["kernel_shape"], 1), dilations) + 1
    short = np.multiply(np.subtract(x.shape[2:], 1), strides) + spans - np.multiply(padding, 2)
    extra = np.maximum(np.subtract(call.shape[2:], short), 0).tolist()
    layer = getattr(functional, f"conv_transpose{x.ndim - 2}d")
    whole = layer(x, weight, bias, strides, padding, extra, call["group"], dilations)
    fits = whole.shape[2:] == call.shape[2:]
    return whole if fits else whole[(..., *map(slice, call.shape[2:]))]


def _max_pool(call: Call, x: Tensor) -> Any:
    call.require(len(call.node.outputs) == 1, "indices")
    x, padding = _own_padding(call, x, -math.inf)
    pool, kernel = getattr(functional, f"max_pool{x.ndim - 2}d"), call["kernel_shape"]
    return pool(x, kernel, call["strides"], padding, call["dilations"], bool(call["ceil_mode"]))


def _average_pool(call: Call, x: Tensor) -> Any:
    padded, padding = _own_padding(call, x, 0)
    counts = bool(call["count_include_pad"])
    call.require(set(call["dilations"]) == {1}, "dilations")
    call.require(counts or padded is x, "uneven padding that is not counted")
    pool, kernel = getattr(functional, f"avg_pool{x.ndim - 2}d"), call["kernel_shape"]
    return pool(padded, kernel, call["strides"], padding, bool(call["ceil_mode"]), counts)


def _resize(call: Call, x: Tensor, *_: Any) -> Any:
    how = resampling_of(call.graph, call.node, call.runtime)
    if how.kind == "repeat":
        return functional.interpolate(x, call.shape[2:], mode="nearest")
    if how.kind in ("half-pixel", "corners"):
        corners = how.kind == "corners"
        return functional.interpolate(x, call.shape[2:], mode="bilinear", align_corners=corners)
    rows, columns = (torch.tensor(each, dtype=x.dtype) for each in how.matrices)
    return rows @ x @ columns.T


def _depth_to_space(call: Call, x: Tensor) -> Tensor:
    if call["mode"] == "DCR":
        order = torch.arange(x.shape[1]).reshape(call["blocksize"] ** 2, -1).T.reshape(-1)
        x = x.index_select(1, order)
    return functional.pixel_shuffle(x, call["blocksize"])


def _gemm(call: Call, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Any:
    a, b = a.T if call["transA"] else a, b if call["transB"] else b.T
    if call["alpha"] == call["beta"] == 1 and (bias is None or bias.shape == b.shape[:1]):
        return functional.linear(a, b, bias)
    product = call["alpha"] * functional.linear(a, b)
    return product if bias is None else product + call["beta"] * bias


def _slice(call: Call, x: Tensor) -> Tensor:
    before = call.graph.shapes[call.node.inputs[0]]
    for axis, part in enumerate(call["slices"]):
        places = range(before[axis])[part]
        if part.step < 0:
            x = x.index_select(axis, torch.tensor(list(places)))
        elif len(places) < before[axis]:
            x = x[(*[slice(None)] * axis, part)]
    return x


def _gather(call: Call, x: Tensor, places: Tensor) -> Tensor:
    length, known = x.shape[call["axis"]], call.graph.constants.get(call.node.inputs[1])
    if known is None:
        places = torch.where(places < 0, places + length, places)
    elif (known < 0).any():
        places = torch.from_numpy(np.array(known % length))
    return x.index_select(call["axis"], places.reshape(-1).long()).reshape(call.shape)


def _pad(call: Call, x: Tensor, *_: Any) -> Tensor:
    given, axes = call.constant(1), call.constant(3, range(x.ndim))
    pads = np.zeros((2, x.ndim), int)
    pads[:, list(axes)] = np.reshape(given, (2, -1))
    mode = {"edge": "replicate", "wrap": "circular"}.get(call["mode"], call["mode"])
    if mode != "constant":
        call.require(x.ndim > 2 and not pads[:, :2].any(), f"{call['mode']} on the first two axes")
        pads = pads[:, 2:]
    return _padded(x, pads.ravel().tolist(), mode, np.ravel(call.constant(2, 0))[0].item())


def _clip(call: Call, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    if all(name in call.graph.constants for name in filter(None, call.node.inputs[1:])):
        return x.clamp(call.constant(1), call.constant(2))
    return x.clamp(low, high)


def _hard_sigmoid(call: Call, x: Tensor) -> Tensor:
    # coremltools would take Python's numbers for FP32, and go on in that.
    slope, offset = (torch.tensor(call[name], dtype=x.dtype) for name in ("alpha", "beta"))
    return (x * slope + offset).clamp(0, 1)


def _divide(call: Call, a: Tensor, b: Tensor) -> Tensor:
    return torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


def _grid_sample(call: Call, x: Tensor, grid: Tensor) -> Tensor:
    mode = {"linear": "bilinear", "cubic": "bicubic"}.get(call["mode"], call["mode"])
    return functional.grid_sample(x, grid, mode, call["padding_mode"], bool(call["align_corners"]))


def _rounding(call: Call, x: Tensor, scale: Tensor, zeros: Tensor | None = None) -> Any:
    """QuantizeLinear or DequantizeLinear. Runtimes for phones want int8 where ONNX has uint8."""
    grid = call.graph.quantization(call.node)
    zero, dtype = grid.zero.astype(np.int64), grid.zero.dtype
    if dtype == np.uint8:
        zero, dtype = zero - 128, np.dtype(np.int8)
        x = (x.int() - 128).to(torch.int8) if x.dtype == torch.uint8 else x
    limits = np.iinfo(dtype).min + (grid.axis is not None), np.iinfo(dtype).max, _dtype(dtype)
    verb, operators = call.node.op.removesuffix("Linear").lower(), torch.ops.quantized_decomposed
    maker = call.graph.makers.get(call.node.inputs[0])
    if maker and maker.op in ("Concat", "MaxPool", "Resize", "Slice"):
        x = x * 1.0  # or XNNPACK would take it for an integer layer, which cannot change the grid
    if grid.axis is None:
        return getattr(operators, f"{verb}_per_tensor")(x, float(grid.scale), int(zero), *limits)
    call.require(grid.zero.dtype == np.int8, "unsigned weights")
    return getattr(operators, f"{verb}_per_channel")(x, scale, zeros, grid.axis, *limits)


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda call, *inputs: function(*inputs)


def _pairwise(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Any]:
    return lambda call, *inputs: reduce(function, inputs)


def _reducing(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda call, x: function(x, call["axes"], bool(call["keepdims"])) if call["axes"] else x


_SAME_NAME = "Abs Add Atan Ceil Cos Erf Exp Floor Log MatMul Mul Neg Pow Reciprocal Relu Round"
_SAME_NAME += " Sigmoid Sign Sin Sqrt Sub Tanh Where"
_OTHER_NAME: dict[str, Callable[..., Any]] = {
    "And": torch.logical_and,
    "Equal": torch.eq,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "HardSwish": functional.hardswish,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "Mish": functional.mish,
    "Not": torch.logical_not,
    "Or": torch.logical_or,
    "Softplus": functional.softplus,
}
OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: _plain(getattr(torch, name.lower())) for name in _SAME_NAME.split()},
    **{name: _plain(function) for name, function in _OTHER_NAME.items()},
    "ArgMax": lambda call, x: x.argmax(call["axis"], bool(call["keepdims"])),
    "AveragePool": _average_pool,
    "BatchNormalization": lambda call, x, weight, bias, mean, variance: functional.batch_norm(
        x, mean, variance, weight, bias, eps=call["epsilon"]
    ),
    "Cast": lambda call, x: x.to(call.dtype),
    "Clip": _clip,
    "Concat": lambda call, *inputs: torch.cat(inputs, call["axis"]),
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "DepthToSpace": _depth_to_space,
    "DequantizeLinear": _rounding,
    "Div": _divide,
    "Einsum": lambda call, *inputs: torch.einsum(call["equation"], *inputs),
    "Elu": lambda call, x: functional.elu(x, call["alpha"]),
    "Expand": lambda call, x, _: x.expand(call.shape),
    "Gather": _gather,
    "GatherElements": lambda call, x, places: x.gather(call["axis"], places.long()),
    "Gelu": lambda call, x: functional.gelu(x, approximate=call["approximate"]),
    "Gemm": _gemm,
    "GridSample": _grid_sample,
    "HardSigmoid": _hard_sigmoid,
    "InstanceNormalization": lambda call, x, weight, bias: functional.instance_norm(
        x, weight=weight, bias=bias, eps=call["epsilon"]
    ),
    "LayerNormalization": lambda call, x, weight, bias=None: functional.layer_norm(
        x, x.shape[call["axis"] :], weight, bias, call["epsilon"]
    ),
    "LeakyRelu": lambda call, x: functional.leaky_relu(x, call["alpha"]),
    "LogSoftmax": lambda call, x: x.log_softmax(call["axis"]),
    "Max": _pairwise(torch.maximum),
    "MaxPool": _max_pool,
    "Min": _pairwise(torch.minimum),
    "PRelu": lambda call, x, slope: x.relu() - slope * (-x).relu(),
    "Pad": _pad,
    "QuantizeLinear": _rounding,
    "ReduceL2": _reducing(lambda x, axes, keep: (x * x).sum(axes, keep).sqrt()),
    "ReduceMax": _reducing(torch.amax),
    "ReduceMean": _reducing(torch.mean),
    "ReduceMin": _reducing(torch.amin),
    "ReduceSum": _reducing(torch.sum),
    "Reshape": lambda call, x: x.reshape(call.shape),
    "Resize": _resize,
    "Slice": _slice,
    "Softmax": lambda call, x: x.softmax(call["axis"]),
    "Sum": _pairwise(torch.add),
    "Tile": lambda call, x, _: x.repeat(call.constant(1)),
    "TopK": lambda call, x, _: (*x.topk(*call.constant(1), call["axis"], bool(call["largest"])),),
    "Transpose": lambda call, x: x.permute(call["perm"]),
}
