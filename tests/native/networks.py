"""Small networks that are composed at random, with odd shapes, and what each must give."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from graphport.plugin import Artifact, Backend, Request, Target, find_record

KERNELS = ("avx512_vnni", "avx512", "avx_vnni", "avx2", "neon_dot", "portable")
CHANNELS = (1, 2, 3, 4, 5, 7, 8, 12, 15, 16, 17, 24, 31, 33, 48, 65, 80, 97)


@dataclass
class Case:
    target: Target
    x: np.ndarray
    wanted: dict
    #: Of each output's largest value.
    tolerance: float

    @property
    def table(self):
        return self.target.artifact.model.with_suffix(".layers")

    def check(self, found):
        for name, wanted in self.wanted.items():
            limit = self.tolerance * np.abs(wanted).max(initial=1)
            np.testing.assert_allclose(found[name], wanted, 0, limit, err_msg=str(self.table))


class Graph:
    def __init__(self, random):
        self.random, self.nodes, self.constants = random, [], []
        self.shapes = {"x": (self.pick(*CHANNELS), *random.integers(1, 24, 2).tolist())}

    def pick(self, *values):
        return values[self.random.integers(len(values))]

    def node(self, op, *inputs, shape=None, **attributes):
        """Inputs that are no names become constants. The shape is by default the first one's."""
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        name = f"{op}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, names, [name], name, **attributes))
        self.shapes[name] = shape or self.shapes.get(names[0])
        return name

    def constant(self, values):
        self.constants.append(
            numpy_helper.from_array(np.asarray(values), f"c{len(self.constants)}")
        )
        return self.constants[-1].name

    def noise(self, *shape, scale=1.0):
        return (scale * self.random.standard_normal(shape)).astype(np.float32)

    def window(self, x, dilates=True):
        """The attributes of a window that fits the tensor, and the size of its output."""
        axes = []
        for length in self.shapes[x][1:]:
            size, dilation = self.pick(1, 1, 2, 3, 3, 3, 5), self.pick(1, 1, 1, 1 + dilates)
            reach = dilation * (size - 1) + 1
            pads = self.random.integers(0, size, 2).tolist() if self.pick(0, 1) else [size // 2] * 2
            if length + sum(pads) < reach:
                size, dilation, reach, pads = 1, 1, 1, [0, 0]
            stride = self.pick(1, 1, 1, 2, 2, 3)
            axes.append((size, stride, dilation, *pads, (length + sum(pads) - reach) // stride + 1))
        if self.pick(0, 1, 1) and min(self.shapes[x][1:]) > 0:  # the kernels' own special cases
            size, stride = self.pick(1, 3, 5), self.pick(1, 1, 2)
            axes = [
                (size, stride, 1, size // 2, size // 2, (length - 1) // stride + 1)
                for length in self.shapes[x][1:]
            ]
        sizes, strides, dilations, before, after, lengths = zip(*axes, strict=True)
        attributes = {"kernel_shape": sizes, "strides": strides, "pads": before + after}
        return attributes | ({"dilations": dilations} if dilates else {}), lengths

    def save(self, path, outputs):
        def spec(name):
            return helper.make_tensor_value_info(name, 1, (1, *self.shapes[name]))

        graph = helper.make_graph(self.nodes, "g", [spec("x")], map(spec, outputs), self.constants)
        opsets = [helper.make_opsetid("", 19)]
        onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), path)
        return Target(find_record(Backend, "native"), Request(), Artifact(path, path.parent))


def convolution(g, x, groups=None):
    (window, size), inputs = g.window(x), g.shapes[x][0]
    outputs = groups or g.pick(*CHANNELS)
    groups = groups or g.pick(1, 1, 1, 2 - (inputs % 2 or outputs % 2))
    shape = outputs, inputs // groups, *window["kernel_shape"]
    weights = g.noise(*shape, scale=np.prod(shape[1:]) ** -0.5)
    y = g.node("Conv", x, weights, g.noise(outputs), shape=(outputs, *size), group=groups, **window)
    return activation(g, y) if g.pick(0, 1) else y


def depthwise(g, x):
    return convolution(g, x, g.shapes[x][0])


def activation(g, x):
    op = g.pick("Relu", "Clip", "LeakyRelu", "Sigmoid", "HardSigmoid", "HardSwish", "SiLU", "SiLU")
    if op == "SiLU":
        return g.node("Mul", x, g.node("Sigmoid", x))
    return g.node(op, x, *[np.float32(-1), np.float32(2)] * (op == "Clip"))


def pool(g, x):
    op, (window, size) = g.pick("MaxPool", "AveragePool"), g.window(x, dilates=False)
    window |= {"count_include_pad": g.pick(0, 1)} if op == "AveragePool" else {}
    return g.node(op, x, shape=(g.shapes[x][0], *size), **window)


def alike(g, x, first_axis):
    others = [n for n, shape in g.shapes.items() if shape[first_axis:] == g.shapes[x][first_axis:]]
    return g.pick(*others)


def residual(g, x):
    channels = g.shapes[x][0]
    y = g.node("Conv", x, g.noise(channels, channels, 1, 1, scale=channels**-0.5))
    y = activation(g, y) if g.pick(0, 1) else y
    return g.node(g.pick("Add", "Add", "Sub", "Mul"), *g.pick((x, y), (y, alike(g, x, 0))))


def affine(g, x):
    values = g.random.uniform(0.5, 2, (g.shapes[x][0], 1, 1)).astype(np.float32)
    if g.pick(0, 1):
        return g.node("BatchNormalization", x, *[values.ravel()] * 4)
    return g.node(g.pick("Add", "Sub", "Mul", "Div"), x, values)


def gate(g, x):
    mean = g.node("GlobalAveragePool", x, shape=(g.shapes[x][0], 1, 1))
    return g.node("Mul", x, g.node("HardSigmoid", mean))


def upsample(g, x):
    (channels, height, width), factor = g.shapes[x], g.pick(2, 2, 3)
    how = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    scales, shape = np.float32([1, 1, factor, factor]), (channels, factor * height, factor * width)
    return g.node("Resize", x, "", scales, shape=shape, **how) if height * width < 300 else x


def concat(g, x):
    other = alike(g, x, 1)
    shape = g.shapes[x][0] + g.shapes[other][0], *g.shapes[x][1:]
    return g.node("Concat", x, other, axis=1, shape=shape)


def part(g, x):
    first, end = sorted(g.random.choice(g.shapes[x][0] + 1, 2, replace=False).tolist())
    return g.node("Slice", x, [first], [end], [1], shape=(end - first, *g.shapes[x][1:]))


def shuffle(g, x):
    return g.node("Gather", x, g.random.permutation(g.shapes[x][0]), axis=1)


def attention(g, x):
    (channels, *size), heads, width, own = (
        g.shapes[x],
        g.pick(1, 2),
        g.pick(3, 16, 32),
        g.pick(5, 64),
    )
    known = dict(g.shapes)

    def project(count):
        y = g.node("Conv", x, g.noise(heads * count, channels, 1, 1, scale=channels**-0.5))
        return g.node("Reshape", y, [1, heads, count, -1])

    def swap(y):
        return g.node("Transpose", y, perm=[0, 1, 3, 2])

    scores = g.node("Mul", g.node("MatMul", swap(project(width)), project(width)), np.float32(0.2))
    y = g.node("MatMul", project(own), swap(g.node("Softmax", scores, axis=-1)))
    g.shapes = known
    return g.node("Reshape", y, [1, -1, *size], shape=(heads * own, *size))


STEPS = [*[convolution] * 4, *[depthwise] * 2, *[residual] * 2, activation, pool, affine, gate]
STEPS += [upsample, concat, part, shuffle, attention]


def in_floats(seed, folder):
    """Against ONNX Runtime."""
    g, y = Graph(np.random.default_rng(seed)), "x"
    for _ in range(g.random.integers(1, 8)):
        y = g.pick(*STEPS)(g, y)
    outputs = sorted({g.pick(*g.shapes), convolution(g, y) if y == "x" else y} - {"x"})
    path = Path(folder, f"floats{seed}.onnx")
    target, x = g.save(path, outputs), g.noise(1, *g.shapes["x"])
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    wanted = onnxruntime.InferenceSession(path, options).run(outputs, {"x": x})
    return Case(target.compile(), x, dict(zip(outputs, wanted, strict=True)), 2e-5)


def in_integers(seed, folder):
    """Quantized convolutions with powers of two as scales, so that the sums must be exact.

    Some have the largest weights and inputs, whose products would saturate 16 bits.
    """
    g, y = Graph(np.random.default_rng(seed)), "x"
    values = x = g.random.integers(-300, 300, g.shapes["x"]).astype(np.float32)
    for _ in range(g.pick(1, 2, 3)):
        (window, size), inputs, outputs = g.window(y), g.shapes[y][0], g.pick(*CHANNELS)
        zeros = g.random.integers(0, 256, inputs).astype(np.uint8)
        grid = np.ones(inputs, np.float32), zeros
        y = g.node("DequantizeLinear", g.node("QuantizeLinear", y, *grid), *grid)
        shape, largest = (outputs, inputs, *window["kernel_shape"]), g.pick(64, 127)
        weights = g.random.integers(-largest, largest + 1, shape).astype(np.int8)
        weights[0] = largest * (np.prod(shape[1:]) < 500)  # more would not be exact in a float
        scales = 2.0 ** -g.random.integers(6, 10, outputs).astype(np.float32)
        stored = g.node("DequantizeLinear", weights, scales, np.zeros(outputs, np.int8), axis=0)
        # It is never a tie: the engine adds the zero point before it rounds, and ONNX after.
        bias = g.random.integers(-50, 50, outputs).astype(np.float32) + 2.0**-10
        y = g.node("Conv", y, stored, bias, shape=(outputs, *size), **window)

        zeros = zeros.astype(np.int64)[:, None, None]
        whole = (np.rint(values) + zeros).clip(0, 255).astype(np.int64) - zeros
        values = _sums(whole, weights, size, **window) * scales[:, None, None] + bias[:, None, None]
        if g.pick(0, 1):
            y, values = g.node("Relu", y), values.clip(0)
    target = g.save(Path(folder, f"integers{seed}.onnx"), [y])
    return Case(target.compile(), x[None], {y: np.float32(values[None])}, 0)


def _sums(x, weights, size, kernel_shape, strides, dilations, pads):
    padded, sums = np.pad(x, [(0, 0), pads[::2], pads[1::2]]), 0
    for row, column in np.ndindex(*kernel_shape):
        taps = padded[:, row * dilations[0] :: strides[0], column * dilations[1] :: strides[1]]
        sums += np.tensordot(weights[..., row, column], taps[:, : size[0], : size[1]], 1)
    return sums


def cases(folder, count):
    return [make(seed, folder) for make in (in_floats, in_integers) for seed in range(count)]


def damaged(table, random, last=0):
    """A copy with some other small numbers, and a checksum that fits. ``last`` keeps to its end."""
    words = np.frombuffer(table, "<i4").copy()
    small = 4 + np.flatnonzero(np.abs(words[4:].astype(np.int64)) < 2**16)[-last:]
    for place in random.choice(small, random.integers(1, 4)):
        near = words[place] + random.choice([-1, 1])
        words[place] = random.choice(
            [near, near, near, 0, 1, 2, -1, 255, 2**16, 2**31 - 1, -(2**31)]
        )
    body = words[4:].view("<u4")
    sums = np.array([body.sum(dtype="<u4"), body.cumsum(dtype="<u4").sum(dtype="<u4")])
    return table[:8] + sums.tobytes() + body.tobytes()
