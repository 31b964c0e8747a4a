"""Convolutions, pools, resizing and matrix products, in LiteRT."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from graphport_litert._flatbuffer import Grid, Tensor, options
from graphport_litert._lowering import RUNTIME, Lowering, grid_of, ordered, require
from graphport_onnx.fixed import Node
from graphport_onnx.resizing import resampling_of


def conv(to: Lowering, node: Node) -> None:
    graph, writer, given = to.graph, to.writer, node.attributes
    weights = _filters(to, node)
    depthwise = given["group"] > 1 and weights.shape[1] == 1
    order = (1, 2, 3, 0) if depthwise else (0, 2, 3, 1)
    bias = to.values(node.inputs[2]) if node.input(2) else np.zeros(len(weights), np.float32)
    source, stored = map(graph.dequantized, node.inputs[:2])
    reader = graph.sole_reader(output := node.outputs[0])
    activation, grid = schema.ActivationFunctionType.NONE, None
    if source and stored and stored.axis == 0 and reader and reader.op == "QuantizeLinear":
        x, output = to.read(source.integers, True), reader.outputs[0]
        integers = graph.constants[stored.integers].transpose(order)
        step = stored.scale * source.scale
        kernel = writer.constant(integers, grid=Grid(stored.scale, axis=order.index(0)))
        offsets = writer.constant(np.rint(bias / step.astype(np.float64)), np.int32, Grid(step))
        grid = grid_of(graph.quantization(reader))
    else:
        x, kernel = to.read(node.inputs[0], True), writer.weights(weights.transpose(order))
        offsets = writer.weights(bias)
        if reader and reader.op == "Relu":
            activation, output = schema.ActivationFunctionType.RELU, reader.outputs[0]
    x, padding = _padded(to, node, x, given["pads"], 0)
    table = options(
        "DepthwiseConv2D" if depthwise else "Conv2D",
        padding=padding,
        fusedActivationFunction=activation,
        **_pair("stride{}", given["strides"]),
        **_pair("dilation{}Factor", given["dilations"]),
        **({"depthMultiplier": len(weights) // given["group"]} if depthwise else {}),
    )
    name = "DEPTHWISE_CONV_2D" if depthwise else "CONV_2D"
    shape = ordered(graph.shapes[output], True)
    to.hold(output, writer.add(name, [x, kernel, offsets], shape, None, grid, table), True)


def conv_transpose(to: Lowering, node: Node) -> None:
    """LiteRT computes the whole map. What ONNX calls padding is then cut off."""
    writer, given, weights = to.writer, node.attributes, _filters(to, node)
    require(node, given["group"] == 1 and set(given["dilations"]) == {1}, "groups or dilations")
    x, wanted = to.read(node.inputs[0], True), ordered(to.graph.shapes[node.outputs[0]], True)
    sides = np.multiply(np.subtract(x.shape[1:3], 1), given["strides"]) + given["kernel_shape"]
    shape = (wanted[0], *sides.tolist(), wanted[3])
    kernel = writer.weights(weights.transpose(1, 2, 3, 0))
    table = options(
        "TransposeConv", padding=schema.Padding.VALID, **_pair("stride{}", given["strides"])
    )
    inputs = [writer.constant(shape, np.int32), kernel, x]
    y = writer.add("TRANSPOSE_CONV", inputs, shape, x.dtype, options=table)
    start = (0, *given["pads"][:2], 0)
    y = _pad(to, y, (0, 0, *np.maximum(np.add(start, wanted) - shape, 0)[1:3].tolist()), 0)
    if y.shape != wanted:
        y = writer.add("SLICE", [y, *(writer.constant(n, "i4") for n in (start, wanted))], wanted)
    if node.input(2):
        y = writer.add("ADD", [y, writer.constant(to.values(node.inputs[2]))], wanted)
    to.hold(node.outputs[0], y, True)


def pool(to: Lowering, node: Node) -> None:
    writer, given, largest = to.writer, node.attributes, node.op == "MaxPool"
    require(node, len(given["kernel_shape"]) == 2, "other than two spatial axes")
    require(node, set(given["dilations"]) == {1} and len(node.outputs) == 1, "dilations or indices")
    x, shape = to.read(node.inputs[0], True), ordered(to.graph.shapes[node.outputs[0]], True)
    kernel, strides, pads = (np.array(given[key]) for key in ("kernel_shape", "strides", "pads"))
    # The last window may reach past the padding.
    ends = np.maximum((np.array(shape[1:3]) - 1) * strides + kernel - x.shape[1:3] - pads[:2], 0)
    whole = (*pads[:2].tolist(), *ends.tolist())
    padded, padding = (
        _padded(to, node, x, whole, float(np.finfo(np.float32).min))
        if largest
        else (_pad(to, x, whole, 0), schema.Padding.VALID)
    )
    table = options("Pool2D", padding=padding, **_pair("stride{}", given["strides"]))
    table.filterHeight, table.filterWidth = given["kernel_shape"]
    y = writer.add("MAX_POOL_2D" if largest else "AVERAGE_POOL_2D", [padded], shape, options=table)
    if not largest and any(whole):  # the zeros have counted, which not all of them should
        shares = []
        for axis, length in enumerate(x.shape[1:3]):
            starts = np.arange(shape[1 + axis]) * strides[axis] - pads[axis]
            low, high = np.array([-pads[axis], pads[2 + axis]]) * given["count_include_pad"]
            counted = np.minimum(starts + kernel[axis], length + high) - np.maximum(starts, low)
            shares.append(kernel[axis] / counted)
        y = writer.add("MUL", [y, writer.constant(np.outer(*shares)[None, ..., None], "f4")], shape)
    to.hold(node.outputs[0], y, True)


def resize(to: Lowering, node: Node) -> None:
    writer, how = to.writer, resampling_of(to.graph, node, RUNTIME)
    shape = to.graph.shapes[node.outputs[0]]
    if how.kind == "other":
        x, (rows, columns) = to.read(node.inputs[0]), how.matrices
        wide = _product(to, x, writer.constant(columns.T), (*x.shape[:3], shape[3]))
        to.hold(node.outputs[0], _product(to, writer.constant(rows), wide, shape), False)
        return
    inputs = [to.read(node.inputs[0], True), writer.constant(shape[2:], np.int32)]
    if how.kind == "repeat":
        table = options("ResizeNearestNeighbor", halfPixelCenters=True)
        to.emit(node, "RESIZE_NEAREST_NEIGHBOR", inputs, True, table)
    else:
        corners = how.kind == "corners"
        table = options("ResizeBilinear", alignCorners=corners, halfPixelCenters=not corners)
        to.emit(node, "RESIZE_BILINEAR", inputs, True, table)


def gemm(to: Lowering, node: Node) -> None:
    writer, given, shape = to.writer, node.attributes, to.graph.shapes[node.outputs[0]]
    weights = to.values(node.inputs[1])
    require(node, weights is not None, "computed weights")
    x = writer.transpose(to.read(node.inputs[0]), (1, 0) if given["transA"] else (0, 1))
    y = _dense(to, x, given["alpha"] * (weights if given["transB"] else weights.T), shape)
    if node.input(2):
        bias = to.values(node.inputs[2])
        require(node, bias is not None, "a computed bias")
        y = writer.add("ADD", [y, writer.constant(given["beta"] * bias, np.float32)], shape)
    to.hold(node.outputs[0], y, False)


def matmul(to: Lowering, node: Node) -> None:
    writer, shape = to.writer, to.graph.shapes[node.outputs[0]]
    (a, b), weights = map(to.read, node.inputs), to.values(node.inputs[1])
    if weights is not None and weights.ndim == 2 and a.values is None:
        to.hold(node.outputs[0], _dense(to, a, weights.T, shape), False)
        return
    a = a if len(a.shape) > 1 else writer.reshape(a, (1, *a.shape))
    b = b if len(b.shape) > 1 else writer.reshape(b, (*b.shape, 1))
    whole = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    y = _product(to, a, b, whole)
    to.hold(node.outputs[0], y if whole == shape else writer.reshape(y, shape), False)


def _product(to: Lowering, a: Tensor, b: Tensor, shape: Sequence[int]) -> Tensor:
    return to.writer.add("BATCH_MATMUL", [a, b], shape, options=options("BatchMatMul"))


def _dense(to: Lowering, x: Tensor, rows: np.ndarray, shape: Sequence[int]) -> Tensor:
    inputs = [x, to.writer.weights(rows.astype(np.float32)), None]
    table = options("FullyConnected", keepNumDims=True)
    return to.writer.add("FULLY_CONNECTED", inputs, shape, options=table)


def _filters(to: Lowering, node: Node) -> np.ndarray:
    constant = all(to.values(name) is not None for name in filter(None, node.inputs[1:]))
    require(node, constant, "computed weights")
    weights: np.ndarray = to.values(node.inputs[1])
    require(node, weights.ndim == 4, "other than two spatial axes")
    return weights


def _pair(field: str, values: Sequence[int]) -> dict[str, int]:
    return {field.format(side): value for side, value in zip("HW", values, strict=True)}


def _padded(
    to: Lowering, node: Node, x: Tensor, pads: Sequence[int], value: float
) -> tuple[Tensor, int]:
    """The input of a window, and the padding that is left for the layer's own option."""
    given, sides = node.attributes, np.array(x.shape[1:3])
    spans = (np.array(given["kernel_shape"]) - 1) * given["dilations"] + 1
    total = np.maximum((sides - 1) // given["strides"] * given["strides"] + spans - sides, 0)
    if any(pads) and list(pads) == [*total // 2, *(total - total // 2)]:
        return x, schema.Padding.SAME
    return _pad(to, x, pads, value), schema.Padding.VALID


def _pad(to: Lowering, x: Tensor, pads: Sequence[int], value: float) -> Tensor:
    if not any(pads):
        return x
    pairs = np.array([(0, 0), pads[::2], pads[1::2], (0, 0)], np.int32)
    inputs = [x, to.writer.constant(pairs), *[to.writer.constant(value, x.dtype)] * bool(value)]
    shape = (pairs.sum(1) + x.shape).tolist()
    return to.writer.add("PADV2" if value else "PAD", inputs, shape, grid=x.grid)
