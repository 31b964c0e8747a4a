"""The operators of a ``FixedGraph``, in LiteRT."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from graphport_litert import _layers
from graphport_litert._flatbuffer import Tensor, options, type_code
from graphport_litert._lowering import (
    CHANNELS_FIRST,
    Lowering,
    axis_in,
    grid_of,
    ordered,
    require,
)
from graphport_onnx.fixed import Node

#: Operators that treat each value alone, by their names in ONNX and in LiteRT.
_ELEMENTWISE = {
    **{op: op.upper() for op in ("Abs", "Add", "Ceil", "Cos", "Div", "Equal", "Exp", "Floor")},
    **{op: op.upper() for op in ("Greater", "Less", "Log", "Mul", "Neg", "Pow", "Relu", "Round")},
    **{op: op.upper() for op in ("Sign", "Sin", "Sqrt", "Sub", "Tanh")},
    "And": "LOGICAL_AND",
    "GreaterOrEqual": "GREATER_EQUAL",
    "HardSwish": "HARD_SWISH",
    "LessOrEqual": "LESS_EQUAL",
    "Max": "MAXIMUM",
    "Min": "MINIMUM",
    "Not": "LOGICAL_NOT",
    "Or": "LOGICAL_OR",
    "Sigmoid": "LOGISTIC",
    "Sum": "ADD",
    "Where": "SELECT_V2",
}
_REDUCTIONS = {
    "ReduceMax": "REDUCE_MAX",
    "ReduceMean": "MEAN",
    "ReduceMin": "REDUCE_MIN",
    "ReduceSum": "SUM",
}
#: LiteRT has no erf. Abramowitz and Stegun's formula 7.1.26 is within 1.5e-7 of it.
_ERF_STEP, _ERF_TERMS = (
    0.3275911,
    (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592),
)


class _Formula:
    """Builds an operator that LiteRT lacks from those that it has."""

    def __init__(self, to: Lowering, node: Node, last: bool) -> None:
        self._to, self.node, self._last = to, node, last

    def __getitem__(self, key: int | str) -> Any:
        """An input by its place, or an attribute by its name."""
        if isinstance(key, str):
            return self.node.attributes[key]
        return self._to.read(self.node.inputs[key], self._last)

    def __call__(self, name: str, *operands: Any, options: Any = None) -> Tensor:
        writer = self._to.writer
        dtype = next(each.dtype for each in operands if isinstance(each, Tensor))
        inputs = [x if isinstance(x, Tensor) else writer.constant(x, dtype) for x in operands]
        shape = np.broadcast_shapes(*(each.shape for each in inputs))
        return writer.add(name, inputs, shape, options=options)

    def reduce(self, name: str, x: Tensor, axes: Any, keep: bool = True) -> Tensor:
        shape = [
            1 if n in axes else side for n, side in enumerate(x.shape) if keep or n not in axes
        ]
        inputs = [x, self._to.writer.constant(axes, np.int32)]
        return self._to.writer.add(name, inputs, shape, options=options("Reducer", keepDims=keep))

    def standardized(self, x: Tensor, axes: Any) -> Tensor:
        centred = self("SUB", x, self.reduce("MEAN", x, axes))
        variance = self.reduce("MEAN", self("SQUARE", centred), axes)
        return self("MUL", centred, self("RSQRT", self("ADD", variance, self["epsilon"])))

    def per_channel(self, place: int) -> Any:
        rank, values = len(self[0].shape), self._to.settings(self.node, place)
        return values if self._last else values.reshape(-1, *[1] * (rank - 2))


def _formula(build: Callable[[_Formula], Tensor], any_layout: bool = True) -> Any:
    def lower(to: Lowering, node: Node) -> None:
        last = any_layout and _keeps_last(to, node)
        to.hold(node.outputs[0], build(_Formula(to, node, last)), last)

    return lower


def _keeps_last(to: Lowering, node: Node) -> bool:
    return to.is_last(*node.inputs) and len(to.graph.shapes[node.outputs[0]]) == 4


def _elementwise(to: Lowering, node: Node) -> None:
    if to.holds(node.outputs[0]):  # a convolution has taken it in
        return
    name, last = _ELEMENTWISE[node.op], _keeps_last(to, node)
    inputs = [to.read(each, last) for each in node.inputs]
    if node.op == "Pow" and (exponent := inputs[1].values) is not None:
        inputs[1] = to.writer.constant(exponent, inputs[0].dtype)
    while node.op != "Where" and len(inputs) > 2:
        inputs[:2] = [_Formula(to, node, last)(name, *inputs[:2])]
    to.emit(node, name, inputs, last)


def _erf(f: _Formula) -> Tensor:
    size = f("ABS", f[0])
    t = f("DIV", 1, f("ADD", f("MUL", size, _ERF_STEP), 1))
    series = f("MUL", t, _ERF_TERMS[0])
    for term in _ERF_TERMS[1:]:
        series = f("MUL", f("ADD", series, term), t)
    tail = f("MUL", series, f("EXP", f("NEG", f("SQUARE", size))))
    return f("MUL", f("SUB", 1, tail), f("SIGN", f[0]))


def _softplus(f: _Formula) -> Tensor:
    small = f("EXP", f("NEG", f("ABS", f[0])))
    return f("ADD", f("RELU", f[0]), f("LOG", f("ADD", small, 1)))


def _clip(f: _Formula) -> Tensor:
    x: Tensor = f[0]
    for place, name in ((1, "MAXIMUM"), (2, "MINIMUM")):
        x = f(name, x, f[place]) if f.node.input(place) else x
    return x


def _layer_norm(f: _Formula) -> Tensor:
    scaled = f("MUL", f.standardized(f[0], range(f["axis"], len(f[0].shape))), f[1])
    return f("ADD", scaled, f[2]) if f.node.input(2) else scaled


def _instance_norm(f: _Formula) -> Tensor:
    plain = f.standardized(f[0], range(2, len(f[0].shape)))
    return f("ADD", f("MUL", plain, f.per_channel(1)), f.per_channel(2))


def _batch_norm(f: _Formula) -> Tensor:
    weight, bias, mean, variance = map(f.per_channel, range(1, 5))
    factor = weight / np.sqrt(variance + f["epsilon"])
    return f("ADD", f("MUL", f[0], factor), bias - mean * factor)


def _reduce(to: Lowering, node: Node) -> None:
    keep = bool(node.attributes["keepdims"])
    last, axes = to.is_last(node.inputs[0]), node.attributes["axes"]
    last = last and (keep or 1 in axes or {2, 3} <= set(axes))  # what is left keeps its order
    f, axes = _Formula(to, node, last), [axis_in(axis, last) for axis in axes]
    if node.op == "ReduceL2":
        y = f("SQRT", f.reduce("SUM", f("SQUARE", f[0]), axes, keep))
    else:
        y = f.reduce(_REDUCTIONS[node.op], f[0], axes, keep)
    to.hold(node.outputs[0], y, last and keep)


def _softmax(to: Lowering, node: Node) -> None:
    """LiteRT's is along the last axis."""
    last, writer = to.is_last(node.inputs[0]), to.writer
    x, axis = to.read(node.inputs[0], last), axis_in(node.attributes["axis"], last)
    order = list(range(len(x.shape)))
    order[axis], order[-1] = order[-1], axis
    x = writer.transpose(x, order)
    if node.op == "Softmax":
        y = writer.add("SOFTMAX", [x], x.shape, options=options("Softmax", beta=1.0))
    else:
        y = writer.add("LOG_SOFTMAX", [x], x.shape)
    to.hold(node.outputs[0], writer.transpose(y, order), last)


def _reshape(to: Lowering, node: Node) -> None:
    (source,), (output,) = node.inputs, node.outputs
    before, after = to.graph.shapes[source], to.graph.shapes[output]
    last = before == after and to.is_last(source)
    x = to.read(source, last)
    to.hold(output, x if before == after else to.writer.reshape(x, after), last)


def _transpose(to: Lowering, node: Node) -> None:
    last, order = to.is_last(node.inputs[0]), node.attributes["perm"]
    if order == CHANNELS_FIRST and not last:
        to.hold(node.outputs[0], to.read(node.inputs[0]), True)
        return
    y = to.writer.transpose(to.read(node.inputs[0], last), [axis_in(axis, last) for axis in order])
    to.hold(node.outputs[0], y, False)


def _concat(to: Lowering, node: Node) -> None:
    last = _keeps_last(to, node)
    table = options("Concatenation", axis=axis_in(node.attributes["axis"], last))
    inputs = [to.read(name, last) for name in node.inputs if math.prod(to.graph.shapes[name])]
    to.emit(node, "CONCATENATION", inputs, last, table)


def _slice(to: Lowering, node: Node) -> None:
    last, constant = _keeps_last(to, node), partial(to.writer.constant, dtype=np.int32)
    x, slices = to.read(node.inputs[0], last), ordered(node.attributes["slices"], last)
    starts, steps = constant([s.start for s in slices]), [s.step for s in slices]
    if set(steps) == {1}:
        sizes = constant(ordered(to.graph.shapes[node.outputs[0]], last))
        to.emit(node, "SLICE", [x, starts, sizes], last)
        return
    ends = constant(
        [-1 - n if s.stop is None else s.stop for s, n in zip(slices, x.shape, strict=True)]
    )
    to.emit(
        node, "STRIDED_SLICE", [x, starts, ends, constant(steps)], last, options("StridedSlice")
    )


def _pad(to: Lowering, node: Node) -> None:
    last, mode, writer = _keeps_last(to, node), node.attributes["mode"], to.writer
    x = to.read(node.inputs[0], last)
    pairs = np.zeros((len(x.shape), 2), np.int32)
    pairs[to.settings(node, 3, ...)] = to.settings(node, 1).reshape(2, -1).T
    require(node, mode in ("constant", "reflect") and pairs.min() >= 0, f"{mode} or cut sides")
    inputs = [x, writer.constant(ordered(list(pairs), last))]
    if mode == "reflect":
        to.emit(
            node,
            "MIRROR_PAD",
            inputs,
            last,
            options("MirrorPad", mode=schema.MirrorPadMode.REFLECT),
        )
    elif value := np.ravel(to.settings(node, 2, 0))[0]:
        to.emit(node, "PADV2", [*inputs, writer.constant(value, x.dtype)], last)
    else:
        to.emit(node, "PAD", inputs, last)


def _gather(to: Lowering, node: Node) -> None:
    (x, places), axis = map(to.read, node.inputs), node.attributes["axis"]
    if places.values is not None:
        places = to.writer.constant(places.values % x.shape[axis], np.int32)
    to.emit(node, "GATHER", [x, places], False, options("Gather", axis=axis))


def _gather_elements(to: Lowering, node: Node) -> None:
    """As a gather from the flat tensor."""
    writer, (x, places), axis = to.writer, map(to.read, node.inputs), node.attributes["axis"]
    starts = np.indices(places.shape)
    starts[axis] = 0
    f, step = _Formula(to, node, False), math.prod(x.shape[axis + 1 :])
    whole = writer.add("CAST", [places], places.shape, np.int32)
    offsets = f("MUL", f("FLOOR_MOD", whole, x.shape[axis]), step)
    flat = f("ADD", offsets, np.ravel_multi_index(tuple(starts), x.shape))
    to.emit(
        node, "GATHER", [writer.reshape(x, [math.prod(x.shape)]), flat], False, options("Gather")
    )


def _depth_to_space(to: Lowering, node: Node) -> None:
    x, side = to.read(node.inputs[0], True), node.attributes["blocksize"]
    if node.attributes["mode"] == "CRD":
        order = to.writer.constant(np.arange(x.shape[3]).reshape(-1, side**2).T.ravel(), np.int32)
        x = to.writer.add("GATHER", [x, order], x.shape, options=options("Gather", axis=3))
    to.emit(node, "DEPTH_TO_SPACE", [x], True, options("DepthToSpace", blockSize=side))


def _repeat(to: Lowering, node: Node) -> None:
    """Expand and Tile."""
    x, shape = to.read(node.inputs[0]), to.graph.shapes[node.outputs[0]]
    x = to.writer.reshape(x, (1,) * (len(shape) - len(x.shape)) + x.shape)
    to.emit(node, "TILE", [x, to.writer.constant(np.floor_divide(shape, x.shape), "i4")], False)


def _argmax(to: Lowering, node: Node) -> None:
    require(node, not node.attributes["select_last_index"], "select_last_index")
    last = to.is_last(node.inputs[0]) and node.attributes["axis"] == 1
    x, axis = to.read(node.inputs[0], last), axis_in(node.attributes["axis"], last)
    table = options("ArgMax", outputType=schema.TensorType.INT64)
    inputs, shape = [x, to.writer.constant([axis], np.int32)], x.shape[:axis] + x.shape[axis + 1 :]
    y = to.writer.add("ARG_MAX", inputs, shape, np.int64, options=table)
    to.hold(node.outputs[0], to.writer.reshape(y, to.graph.shapes[node.outputs[0]]), False)


def _cast(to: Lowering, node: Node) -> None:
    last = _keeps_last(to, node)
    before, after = (type_code(to.graph.dtypes[each[0]]) for each in (node.inputs, node.outputs))
    table = options("Cast", inDataType=before, outDataType=after)
    to.emit(node, "CAST", [to.read(node.inputs[0], last)], last, table)


def _quantize(to: Lowering, node: Node) -> None:
    if not to.holds(node.outputs[0]):  # or a convolution has made it
        last, rounding = _keeps_last(to, node), to.graph.quantization(node)
        require(node, rounding.axis is None, "a scale for each channel")
        x = to.read(node.inputs[0], last)
        y = to.writer.add("QUANTIZE", [x], x.shape, np.int8, grid_of(rounding))
        to.hold(node.outputs[0], y, last)


def _dequantize(to: Lowering, node: Node) -> None:
    if node.inputs[0] not in to.graph.constants:  # weights are read by their layers
        last = _keeps_last(to, node)
        x = to.read(node.inputs[0], last)
        require(node, x.grid, "integers that no QuantizeLinear has made")
        to.emit(node, "DEQUANTIZE", [x], last)


OPERATORS: dict[str, Callable[[Lowering, Node], None]] = {
    **dict.fromkeys(_ELEMENTWISE, _elementwise),
    **dict.fromkeys((*_REDUCTIONS, "ReduceL2"), _reduce),
    "ArgMax": _argmax,
    "AveragePool": _layers.pool,
    "BatchNormalization": _formula(_batch_norm),
    "Cast": _cast,
    "Clip": _formula(_clip),
    "Concat": _concat,
    "Conv": _layers.conv,
    "ConvTranspose": _layers.conv_transpose,
    "DepthToSpace": _depth_to_space,
    "DequantizeLinear": _dequantize,
    "Erf": _formula(_erf),
    "Expand": _repeat,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "Gelu": _formula(
        lambda f: f("GELU", f[0], options=options("Gelu", approximate=f["approximate"] == "tanh"))
    ),
    "Gemm": _layers.gemm,
    "HardSigmoid": _formula(
        lambda f: f("MINIMUM", f("RELU", f("ADD", f("MUL", f[0], f["alpha"]), f["beta"])), 1)
    ),
    "InstanceNormalization": _formula(_instance_norm, any_layout=False),
    "LayerNormalization": _formula(_layer_norm, any_layout=False),
    "LeakyRelu": _formula(
        lambda f: f("LEAKY_RELU", f[0], options=options("LeakyRelu", alpha=f["alpha"]))
    ),
    "LogSoftmax": _softmax,
    "MatMul": _layers.matmul,
    "MaxPool": _layers.pool,
    "Mish": _formula(lambda f: f("MUL", f[0], f("TANH", _softplus(f)))),
    "PRelu": _formula(lambda f: f("ADD", f("RELU", f[0]), f("MUL", f("MINIMUM", f[0], 0), f[1]))),
    "Pad": _pad,
    "QuantizeLinear": _quantize,
    "Reciprocal": _formula(lambda f: f("DIV", 1, f[0])),
    "Reshape": _reshape,
    "Resize": _layers.resize,
    "Slice": _slice,
    "Softmax": _softmax,
    "Softplus": _formula(_softplus),
    "Tile": _repeat,
    "Transpose": _transpose,
}
