"""Small graphs, each with its answer worked out in numpy."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import onnx.parser
from numpy.lib.stride_tricks import sliding_window_view

from graphport.plugin._data import Axis
from graphport.plugin._options import Extent

#: The text of every graph is valid from opset 11 up to this one.
OPSET = 17


@dataclass(frozen=True)
class GraphCase:
    name: str
    text: str
    #: Gives the outputs, in order, from the inputs in order and the weights by name.
    answer: Callable[..., Sequence[Any]]
    #: The shape of each, for seeded noise, or its values.
    weights: Mapping[str, Any] = field(default_factory=dict)
    axes: Mapping[str, Axis] = field(default_factory=dict)
    #: It is work before or after a network, which some backends leave to the host.
    postprocessing: bool = False
    #: Other names for its inputs and outputs, in order.
    renamed: Sequence[str] = ()

    def arrays(self) -> dict[str, Any]:
        random = np.random.default_rng(0)
        return {
            name: random.standard_normal(each, np.float32) if isinstance(each, tuple) else each
            for name, each in self.weights.items()
        }

    def graph(self, opset: int) -> onnx.ModelProto:
        model = onnx.parser.parse_model(
            f'<ir_version: 8, opset_import: ["": {opset}]> g {self.text}'
        )
        graph = model.graph
        graph.initializer.extend(
            onnx.numpy_helper.from_array(a, n) for n, a in self.arrays().items()
        )
        ends = [*graph.input, *graph.output]
        names = dict(zip((each.name for each in ends), self.renamed, strict=False))
        for number, node in enumerate(graph.node):
            node.name = f"{node.op_type}_{number}"
            for side in (node.input, node.output):
                side[:] = [names.get(name, name) for name in side]
        for value in ends:
            value.name = names.get(value.name, value.name)
        return model


def _windows(x: Any, side: int, stride: int = 1, pad: int = 0) -> Any:
    """[B, C, rows, columns, side, side]."""
    padded = np.pad(x.astype(np.float64), ((0, 0), (0, 0), (pad, pad), (pad, pad)))
    return sliding_window_view(padded, (side, side), (2, 3))[:, :, ::stride, ::stride]


def _conv(x: Any, w: Any, stride: int = 1) -> Any:
    return np.einsum("bcyxij,ocij->boyx", _windows(x, 3, stride, 1), w)


def _softmax(x: Any) -> Any:
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def _doubled(x: Any, axis: int) -> Any:
    """Bilinear, with pixels' centres at their halves."""
    known = np.arange(x.shape[axis])
    places = np.arange(2 * len(known)) / 2 - 0.25
    return np.apply_along_axis(lambda line: np.interp(places, known, line), axis, x)


def _survivors(x: Any, **_: Any) -> list[Any]:
    """The first two boxes overlap, so the worse of them goes."""
    order = [box for box in np.argsort(-x[0, 0]) if box != x[0, 0, :2].argmin()]
    return [np.array([[0, 0, box] for box in order])]


_CONV = "Conv <kernel_shape = [3, 3], pads = [1, 1, 1, 1]>"
_FILTERS = {"w": (4, 3, 3, 3)}
_TWICE = {"roi": np.zeros(0, np.float32), "scales": np.array([1, 1, 2, 2], np.float32)}
_SIDE = Axis(extent=Extent(8, 32), traced=16, others=(9, 32))

CASES = (
    GraphCase(
        "convolution",
        """(float[1, 3, 9, 12] x) => (float[1, 4, 5, 6] y) {
            c = Conv <kernel_shape = [3, 3], pads = [1, 1, 1, 1], strides = [2, 2]> (x, w, b)
            y = Relu (c) }""",
        lambda x, w, b: [(_conv(x, w, 2) + b[:, None, None]).clip(0)],
        {**_FILTERS, "b": (4,)},
    ),
    GraphCase(
        "depthwise-convolution",
        """(float[1, 5, 6, 7] x) => (float[1, 5, 6, 7] y) {
            y = Conv <kernel_shape = [3, 3], pads = [1, 1, 1, 1], group = 5> (x, w) }""",
        lambda x, w: [np.einsum("bcyxij,cij->bcyx", _windows(x, 3, pad=1), w[:, 0])],
        {"w": (5, 1, 3, 3)},
    ),
    GraphCase(
        "pooling",
        """(float[1, 3, 6, 8] x) => (float[1, 3, 3, 4] most, float[1, 3, 1, 1] mean) {
            most = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (x)
            mean = GlobalAveragePool (x) }""",
        lambda x: [_windows(x, 2, 2).max((4, 5)), x.mean((2, 3), keepdims=True)],
    ),
    GraphCase(
        "classifier",
        """(float[2, 3, 2, 2] x) => (float[2, 5] y) {
            rows = Flatten (x)
            logits = Gemm <transB = 1> (rows, w, b)
            y = Softmax <axis = 1> (logits) }""",
        lambda x, w, b: [_softmax(x.reshape(2, 12) @ w.T + b)],
        {"w": (5, 12), "b": (5,)},
    ),
    GraphCase(
        "resizing",
        """(float[1, 2, 4, 5] x) => (float[1, 2, 8, 10] y) {
            y = Resize <mode = "linear"> (x, roi, scales) }""",
        lambda x, **_: [_doubled(_doubled(x, 2), 3)],
        _TWICE,
    ),
    GraphCase(
        "layout",
        f"""(float[1, 3, 4, 5] x) => (float[1, 20, 4] y) {{
            c = {_CONV} (x, w)
            last = Transpose <perm = [0, 2, 3, 1]> (c)
            y = Reshape (last, shape) }}""",
        lambda x, w, shape: [_conv(x, w).transpose(0, 2, 3, 1).reshape(shape)],
        {**_FILTERS, "shape": np.array([1, 20, 4], np.int64)},
    ),
    GraphCase(
        "tensors-by-name",
        """(float[1, 2, 3, 4] z, float[1, 2, 3, 4] a)
            => (float[1, 2, 3, 4] y, float[1, 4, 3, 4] b, float[1, 2, 3, 4] c) {
            y = Sub (z, a)
            b = Concat <axis = 1> (a, y)
            c = Sigmoid (z) }""",
        lambda z, a: [z - a, np.concatenate([a, z - a], 1), 1 / (1 + np.exp(-z))],
    ),
    GraphCase(
        "exporters-names",
        f"(float[1, 3, 4, 4] x) => (float[1, 4, 4, 4] y) {{ y = {_CONV} (x, w) }}",
        lambda x, w: [_conv(x, w)],
        _FILTERS,
        renamed=("input.1", "/head/Conv_output_0"),
    ),
    GraphCase(
        "dynamic-batch",
        f"(float[batch, 3, 4, 5] x) => (float[batch, 4, 4, 5] y) {{ y = {_CONV} (x, w) }}",
        lambda x, w: [_conv(x, w)],
        _FILTERS,
        {"batch": Axis(extent=Extent(1, 4), traced=2, others=(1, 4))},
    ),
    GraphCase(
        "dynamic-size",
        f"""(float[1, 3, height, width] x) => (float[1, 4, height, width] y) {{
            y = {_CONV} (x, w) }}""",
        lambda x, w: [_conv(x, w)],
        _FILTERS,
        {"height": _SIDE, "width": _SIDE},
    ),
    GraphCase(
        "bytes-in",
        f"""(uint8[1, 4, 5, 3] x) => (float[1, 4, 4, 5] y) {{
            floats = Cast <to = 1> (x)
            planes = Transpose <perm = [0, 3, 1, 2]> (floats)
            y = {_CONV} (planes, w) }}""",
        lambda x, w: [_conv(x.transpose(0, 3, 1, 2), w)],
        _FILTERS,
        postprocessing=True,
    ),
    GraphCase(
        "integers-out",
        """(float[2, 9] x) => (float[2, 3] best, int32[2, 3] places, int64[2] first) {
            best, wide = TopK (x, k)
            places = Cast <to = 6> (wide)
            first = ArgMax <axis = 1, keepdims = 0> (x) }""",
        lambda x, k: [-np.sort(-x)[:, :3], np.argsort(-x)[:, :3], x.argmax(1)],
        {"k": np.array([3], np.int64)},
        postprocessing=True,
    ),
    GraphCase(
        "nms",
        """(float[1, 1, 4] x) => (int64[found, 3] y) {
            scores = Sigmoid (x)
            y = NonMaxSuppression (boxes, scores, most, overlap, least) }""",
        _survivors,
        {
            "boxes": np.array(
                [[[0, 0, 4, 4], [0, 0, 4, 5], [3, 3, 7, 7], [8, 8, 9, 9]]], np.float32
            ),
            "most": np.array([4], np.int64),
            "overlap": np.array([0.5], np.float32),
            "least": np.array([0], np.float32),
        },
        postprocessing=True,
    ),
)
