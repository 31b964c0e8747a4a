"""From the operators of a graph to the engine's layers."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from graphport_native._builder import Builder, Tensor
from graphport_native._table import Activation, Kind, Layer, View, Window
from graphport_onnx.fixed import FixedGraph, Node, unsupported
from graphport_onnx.resizing import resampling_of

ENGINE = "the native engine"
_LONGEST_WINDOW = 255


@dataclass(frozen=True)
class _Transposed:
    """Queries or the weights of attention, with their last two axes swapped."""

    of: Any


@dataclass(frozen=True)
class _Scores:
    """Queries times keys. They are computed only as a part of attention."""

    queries: Tensor
    keys: Tensor
    after_softmax: bool = False


class Lowering:
    """A tensor's first axis is the batch, and its last one or two are the cells of a map."""

    def __init__(self, graph: FixedGraph) -> None:
        graph.require(ENGINE, _OPERATORS)
        image, *others = graph.inputs
        if others or len(image.shape) != 4 or image.dtype not in ("uint8", "float32"):
            raise unsupported(ENGINE, "other inputs than one batch of images or maps")
        self.graph, self._pixels = graph, {image.name} if image.dtype == "uint8" else set()
        self.builder = Builder(graph.shapes[image.name][3 if self._pixels else 1])
        self._tensors: dict[str, Any] = {image.name: self.builder.input}
        #: The height and width of each tensor's map.
        self._sizes = {
            image.name: graph.shapes[image.name][1:3]
            if self._pixels
            else graph.shapes[image.name][2:]
        }
        for node in graph.nodes:
            self._node = node
            if node.outputs[0] not in self._tensors and not self._is_constant(node.outputs[0]):
                self._lower(node)

    def view(self, name: str) -> View:
        tensor = self._tensors.get(name)
        if not isinstance(tensor, Tensor) or tensor.zeros is not None or name in self._pixels:
            raise unsupported(ENGINE, f"{name!r} as an output")
        if self.graph.shapes[name][2:] not in ((), self._sizes[name]) or tensor.channels.ndim > 1:
            raise unsupported(ENGINE, f"an output that is no map or vector ({name!r})")
        return self.builder.view(replace(tensor, owned=False))

    def _lower(self, node: Node) -> None:
        varying = [name for name in node.inputs if name in self._tensors]
        self._require(varying, "constant inputs only")
        self._require(node.op in ("Cast", "Transpose") or self._pixels.isdisjoint(varying), "bytes")
        self._size = self._sizes[varying[0]]
        self._output = node.outputs[0]
        result = _OPERATORS[node.op](self)
        shared = not self.graph.sole_reader(self._output) and not self._silu_of(self._output)
        if shared and isinstance(result, Tensor) and result.zeros is None:
            result = replace(self.builder.plain(result) if result.owned else result, owned=False)
        self._tensors[self._output], self._sizes[self._output] = result, self._size

    # What the operators below have in common.

    def __getitem__(self, attribute: str) -> Any:
        return self._node.attributes[attribute]

    def _require(self, holds: object, otherwise: str) -> None:
        if not holds:
            raise unsupported(
                ENGINE, f"{self._node.op} with {otherwise} (node {self._node.name!r})"
            )

    def _is_constant(self, name: str) -> bool:
        stored = self.graph.dequantized(name)
        return (stored.integers if stored else name) in self.graph.constants

    def _input(self, place: int = 0) -> Tensor:
        tensor = self._tensors.get(self._node.inputs[place])
        self._require(isinstance(tensor, Tensor) and tensor.zeros is None, "this kind of input")
        return tensor  # type: ignore[return-value]

    def _map(self) -> Tensor:
        """The first input, for a step that gives a map of the output's size."""
        before, after = (self.graph.shapes[name] for name in (self._node.inputs[0], self._output))
        self._require(before[2:] == self._size, "an input that is no map")
        self._size = (*after[2:], 1, 1)[:2]
        return self._input()

    def _constant(self, place: int, default: Any = None) -> Any:
        name = self._node.input(place)
        self._require(not name or name in self.graph.constants, "a computed input")
        return self.graph.constants.get(name, default)

    def _per_channel(self, x: Tensor, values: Any) -> Any:
        """A constant that broadcasts against the output, in the shape of its channels."""
        rank, axes = len(self.graph.shapes[self._output]), x.channels.ndim
        shape = (1,) * (rank - values.ndim) + values.shape
        self._require(values.size == math.prod(shape[1 : 1 + axes]), "a constant for each cell")
        return values.reshape(shape[1 : 1 + axes]).astype(np.float64)

    def _windows(self) -> tuple[Window, Window]:
        self._require(len(self["kernel_shape"]) == 2, "other than two spatial axes")
        parts = (
            *(self[key] for key in ("kernel_shape", "strides", "dilations")),
            self["pads"][:2],
            self["pads"][2:],
        )
        self._require(max(map(max, parts)) <= _LONGEST_WINDOW, "so large a window")
        rows, columns = (Window(*each) for each in zip(*parts, strict=True))
        return rows, columns

    def _silu_of(self, name: str) -> Node | None:
        """The Mul, if the tensor is read by a SiLU alone."""
        readers = {node.op: node for node in self.graph.readers[name]}
        delivered = any(spec.name == name for spec in self.graph.outputs)
        if delivered or len(self.graph.readers[name]) != 2 or readers.keys() != {"Sigmoid", "Mul"}:
            return None
        fits = self.graph.sole_reader(readers["Sigmoid"].outputs[0]) is readers["Mul"]
        return readers["Mul"] if fits else None

    def _arranged(self, x: Tensor, arrange: Callable[[Any], Any]) -> Tensor:
        """``arrange`` gets the channels with an axis for the batch."""
        return x.rearranged(lambda channels: arrange(channels[None])[0])

    # Layers.

    def conv(self) -> Tensor:
        node, groups, windows = self._node, self["group"], self._windows()
        stored, x = self.graph.dequantized(node.inputs[1]), self._tensors.get(node.inputs[0])
        if stored and isinstance(x, Tensor) and x.zeros is not None:
            weights, scales = self.graph.constants[stored.integers], stored.scale
            self._require(
                weights.dtype == np.int8 and not stored.zero.any() and not stored.axis,
                "these INT8 weights",
            )
            self._size = self.graph.shapes[self._output][2:]
        else:
            x, weights, scales = self._map(), self._constant(1), np.ones(())
        if groups > 1 and weights.shape[:2] == (groups, 1) and x.zeros is None:
            filters = weights[:, 0].transpose(1, 2, 0).astype("<f4")
            y = self.builder.by_channel(
                lambda views, places: Layer(
                    Kind.DEPTHWISE, len(places), views, *windows, weights=filters[..., places]
                ),
                x,
            )
        else:
            x = x if x.zeros is not None else self.builder.plain(x)
            parts = zip(np.split(x.channels, groups), np.split(weights, groups), strict=True)
            made = [
                self.builder.convolve(Tensor(c, zeros=x.zeros), w, *windows).channels
                for c, w in parts
            ]
            y = Tensor(np.concatenate(made), owned=True)
        return self.builder.plain(y.times(scales, self._constant(2, 0.0)))

    def gemm(self) -> Tensor:
        self._require(not self["transA"] and self._size == (1, 1), "an input that is no vector")
        weights = self["alpha"] * (self._constant(1) if self["transB"] else self._constant(1).T)
        y = self.builder.convolve(self._input(), weights[..., None, None], Window(), Window())
        return y.times(1.0, self["beta"] * self._per_channel(y, self._constant(2, np.zeros(()))))

    def pool(self) -> Tensor:
        kind = Kind.MAX_POOL if self._node.op == "MaxPool" else Kind.AVERAGE_POOL
        self._require(
            set(self["dilations"]) == {1} and len(self._node.outputs) == 1, "dilations or indices"
        )
        (rows, columns), ceil_mode = self._windows(), bool(self["ceil_mode"])
        settings = rows, columns, ceil_mode, bool(self._node.attributes.get("count_include_pad"))
        return self.builder.by_channel(
            lambda views, places: Layer(kind, len(places), views, *settings), self._map()
        )

    def mean(self) -> Tensor:
        """Over the whole map. It may come as a mean of the rows' means."""
        after = self.graph.sole_reader(self._output)
        if (
            self["axes"] == (3,)
            and after
            and after.op == "ReduceMean"
            and after.attributes["axes"] == (2,)
        ):
            self._output = after.outputs[0]
        else:
            self._require(self["axes"] == (2, 3), "other axes than height and width")
        x, self._size = self._map(), (1, 1)
        return self.builder.by_channel(
            lambda views, places: Layer(Kind.MEAN, len(places), views), x
        )

    def resize(self) -> Tensor:
        x, windows = self._map(), []
        for matrix in resampling_of(self.graph, self._node, ENGINE).matrices:
            new, old = matrix.shape
            factor = math.ceil(new / old)
            whole = new % old == 0 or new == 2 * old - 1  # the engine cuts that to fit a residual
            repeats = np.array_equal(matrix, np.eye(old).repeat(factor, 0)[:new])
            self._require(whole and repeats, "other than nearest, by a whole factor")
            windows.append(Window(stride=factor))
        rows, columns = windows
        return self.builder.by_channel(
            lambda views, places: Layer(Kind.UPSAMPLE, len(places), views, rows, columns), x
        )

    # Steps on each value.

    def arithmetic(self) -> Any:
        op, names = self._node.op, self._node.inputs
        if not any(map(self._is_constant, names)):
            return self._of_two_tensors()
        place = int(self._is_constant(names[0]))
        constant = self._constant(1 - place)
        if isinstance(scores := self._tensors[names[place]], _Scores) and not scores.after_softmax:
            self._require(
                op in ("Mul", "Div") and not constant.ndim and not place, "scores of attention"
            )
            return replace(
                scores, queries=scores.queries.times(float(constant) ** (1 if op == "Mul" else -1))
            )
        x = self._input(place)
        values = self._per_channel(x, constant)
        self._require(
            self.graph.shapes[names[place]] == self.graph.shapes[self._output], "a wider constant"
        )
        if op in ("Mul", "Div"):
            self._require(op == "Mul" or not place, "a computed divisor")
            return x.times(values if op == "Mul" else 1 / values)
        return (
            x.times(-1.0, values)
            if op == "Sub" and place
            else x.times(1.0, values if op == "Add" else -values)
        )

    def _of_two_tensors(self) -> Tensor:
        op, names, shapes = self._node.op, self._node.inputs, self.graph.shapes
        a, b = self._input(0), self._input(1)
        if names[0] == names[1]:
            a = b = replace(self.builder.plain(a), owned=False)
        alike = shapes[names[0]] == shapes[names[1]]
        if op in ("Add", "Sub"):
            self._require(alike, "inputs of different shapes")
            return self.builder.sum(a, b.times(-1.0) if op == "Sub" else b)
        sizes = [self._sizes[name] for name in names]
        gated = (
            a.channels.shape == b.channels.shape
            and (1, 1) in sizes
            and len(shapes[names[0]]) == len(shapes[names[1]])
        )
        self._require(op == "Mul" and (alike or gated), "these two inputs")
        self._size = max(sizes)
        inputs = (b, a) if sizes[0] < sizes[1] else (a, b)
        return self.builder.by_channel(
            lambda views, places: Layer(Kind.COPY, len(places), views), *inputs
        )

    def batch_norm(self) -> Tensor:
        weight, bias, mean, variance = (
            self._constant(place).astype(np.float64) for place in range(1, 5)
        )
        factor = weight / np.sqrt(variance + self["epsilon"])
        return self._map().times(factor, bias - mean * factor)

    def sigmoid(self) -> Tensor:
        if product := self._silu_of(self._node.inputs[0]):
            self._output = product.outputs[0]
        return self.builder.activate(
            self._input(), Activation.SILU if product else Activation.SIGMOID
        )

    def activation(self) -> Tensor:
        x, activate = self._input(), self.builder.activate
        match self._node.op:
            case "Relu":
                return activate(x, Activation.CLIP, 0)
            case "Clip":
                return activate(
                    x, Activation.CLIP, self._constant(1, -math.inf), self._constant(2, math.inf)
                )
            case "LeakyRelu":
                return activate(x, Activation.LEAKY, self["alpha"])
            case "HardSigmoid":
                return activate(x.times(self["alpha"], self["beta"]), Activation.CLIP, 0, 1)
        return activate(x, Activation.HARD_SWISH)

    def quantize(self) -> Tensor:
        x, grid = self._map(), self.graph.quantization(self._node)
        self._require(grid.zero.dtype == np.uint8 and grid.axis in (None, 1), "this grid")
        return self.builder.quantize(x.times(1 / grid.scale.astype(np.float64)), grid.zero)

    def dequantize(self) -> Any:
        self._require(np.all(self.graph.quantization(self._node).scale == 1), "a scale of its own")
        return self._tensors[self._node.inputs[0]]

    def cast(self) -> Tensor:
        self._require(self.graph.dtypes[self._output] == np.float32, "another type than float32")
        if self._node.inputs[0] in self._pixels:
            self._pixels.add(self._output)
        return self._input()

    # Steps that only move channels.

    def concat(self) -> Tensor:
        parts = [self.builder.plain(self._input(n)).channels for n in range(len(self._node.inputs))]
        self._require(1 <= self["axis"] <= parts[0].ndim, "another axis than the channels")
        return Tensor(np.concatenate(parts, self["axis"] - 1))

    def slice(self) -> Tensor:
        x, before, after = (
            self._input(),
            *(self.graph.shapes[n] for n in (self._node.inputs[0], self._output)),
        )
        end = 1 + x.channels.ndim
        forwards = all(each.step == 1 for each in self["slices"][end:])
        self._require(
            before[0] == after[0] and before[end:] == after[end:] and forwards, "a part of a map"
        )
        return self._arranged(x, lambda channels: channels[(..., *self["slices"][1:end])])

    def gather(self) -> Tensor:
        x, places = self._input(), self._constant(1)
        self._require(
            1 <= self["axis"] <= x.channels.ndim and places.ndim == 1,
            "another axis than the channels",
        )
        return self._arranged(x, lambda channels: channels.take(places, self["axis"]))

    def reshape(self) -> Tensor:
        x, before, after = (
            self._input(),
            *(self.graph.shapes[n] for n in (self._node.inputs[0], self._output)),
        )
        tails = (self._size, (math.prod(self._size),), *[()] * (self._size == (1, 1)))
        ends = [
            len(after) - len(t)
            for t in tails
            if after[len(after) - len(t) :] == t and len(after) - len(t) > 1
        ]
        self._require(ends and after[0] == before[0], "cells that become channels")
        return replace(
            x.rearranged(lambda channels: channels.reshape(after[1 : ends[0]])), owned=x.owned
        )

    def transpose(self) -> Any:
        order, x = self["perm"], self._tensors[self._node.inputs[0]]
        if self._node.inputs[0] in self._pixels:
            self._require(order == (0, 3, 1, 2), "bytes")
            return x
        if order == (0, 1, 3, 2) and not (isinstance(x, Tensor) and x.channels.ndim != 2):
            return _Transposed(x)
        end = 1 + self._input().channels.ndim
        self._require(
            order[0] == 0 and order[end:] == tuple(range(end, len(order))), "cells that move"
        )
        return self._arranged(x, lambda channels: channels.transpose(order[:end]))

    # Attention over the cells of a map, as YOLO11 has it.

    def matmul(self) -> Any:
        match [self._tensors.get(name) for name in self._node.inputs]:
            case [_Transposed(Tensor() as queries), Tensor() as keys] if keys.channels.ndim == 2:
                return _Scores(replace(queries, owned=False), keys)
            case [Tensor() as values, _Transposed(_Scores(queries, keys, True))] if (
                values.channels.ndim == 2
            ):
                heads = [self._head(n, queries, keys, values) for n in range(len(values.channels))]
                return Tensor(np.stack(heads), owned=True)
        return self._require(False, "inputs that are not those of attention")

    def _head(self, number: int, *inputs: Tensor) -> Any:
        views = [self.builder.view(x.rearranged(lambda channels: channels[number])) for x in inputs]
        return self.builder.add(Layer(Kind.ATTENTION, views[2].channels, views)).channels

    def softmax(self) -> _Scores:
        scores = self._tensors[self._node.inputs[0]]
        fits = isinstance(scores, _Scores) and not scores.after_softmax and self["axis"] == 3
        self._require(fits, "an input that is not the scores of attention")
        return replace(scores, after_softmax=True)  # type: ignore[no-any-return]


_OPERATORS: dict[str, Callable[[Lowering], Any]] = {
    **dict.fromkeys(("Add", "Div", "Mul", "Sub"), Lowering.arithmetic),
    **dict.fromkeys(("AveragePool", "MaxPool"), Lowering.pool),
    **dict.fromkeys(("Clip", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu"), Lowering.activation),
    "BatchNormalization": Lowering.batch_norm,
    "Cast": Lowering.cast,
    "Concat": Lowering.concat,
    "Conv": Lowering.conv,
    "DequantizeLinear": Lowering.dequantize,
    "Gather": Lowering.gather,
    "Gemm": Lowering.gemm,
    "MatMul": Lowering.matmul,
    "QuantizeLinear": Lowering.quantize,
    "ReduceMean": Lowering.mean,
    "Reshape": Lowering.reshape,
    "Resize": Lowering.resize,
    "Sigmoid": Lowering.sigmoid,
    "Slice": Lowering.slice,
    "Softmax": Lowering.softmax,
    "Transpose": Lowering.transpose,
}
