"""The two converters that we write ourselves, operator by operator, against ONNX Runtime."""

from contextlib import closing

import numpy as np
import onnx.parser
import onnxruntime
import pytest
import torch

from graphport.plugin import Artifact, Backend, Request, RequestError, Target, find_record
from graphport_onnx.fixed import FixedGraph
from graphport_onnx_to_torch.program import GraphModule

WINDOWS = [
    "kernel_shape = [3, 3], pads = [1, 1, 1, 1]",
    "kernel_shape = [3, 2], pads = [1, 1, 1, 1], strides = [2, 2]",
    "kernel_shape = [3, 3], pads = [0, 1, 2, 0], strides = [1, 2]",
    'kernel_shape = [2, 3], auto_pad = "SAME_LOWER", strides = [2, 1]',
    'kernel_shape = [2, 3], auto_pad = "SAME_UPPER"',
]
RESIZES = [
    'mode = "nearest", coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"',
    'mode = "nearest"',
    'mode = "linear"',
    'mode = "linear", coordinate_transformation_mode = "align_corners"',
    'mode = "linear", coordinate_transformation_mode = "asymmetric"',
    'mode = "cubic"',
]
COMPARISONS = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual")
UNARY = "Abs Ceil Cos Erf Exp Floor Gelu HardSigmoid HardSwish LeakyRelu Mish Neg Relu Round"
UNARY += " Sigmoid Sign Sin Softplus Tanh Identity Flatten GlobalAveragePool GlobalMaxPool"
#: x is [2, 4, 7, 10]. A name such as w4_3 is noise of that shape, and i1_m2 is the list [1, -2].
BODIES = [
    *(f"y = {op} (x)" for op in UNARY.split()),
    *(f"a = Exp (x) y = {op} (a)" for op in ("Log", "Sqrt", "Reciprocal")),
    *(f"y = {op} (x, w4_1_1)" for op in ("Add", "Sub", "Mul", "Div", "Max", "Min", "PRelu")),
    *(f"a = {op} (x, w10) y = Where (a, x, w1_4_1_1)" for op in COMPARISONS),
    "a = Greater (x, w1) b = Not (a) c = Or (a, b) d = And (c, b) y = Cast <to = 1> (d)",
    "a = Abs (x) y = Pow (a, w1)",
    "y = Sum (x, w10, x)",
    "a = ReduceMean <keepdims = 0> (x, i0_1) y = Mul (a, x)",
    *(f"y = Conv <{w}> (x, w6_4_{w[16]}_{w[19]}, w6)" for w in WINDOWS),
    "y = Conv <dilations = [2, 1], pads = [2, 1, 2, 1]> (x, w6_4_3_3)",
    "y = Conv <group = 4, pads = [1, 1, 1, 1], strides = [2, 2]> (x, w8_1_3_3, w8)",
    "y = Conv <group = 2> (x, w6_2_3_3)",
    "a = Conv (x, w4_4_1_1) b = Relu (a) y = Add (a, b)",
    "y = ConvTranspose <strides = [2, 2]> (x, w4_3_2_2, w3)",
    "y = ConvTranspose <strides = [2, 2], pads = [1,1,1,1], output_padding = [1, 0]> (x, w4_3_3_3)",
    *(f"y = MaxPool <{w}> (x)" for w in WINDOWS),
    *(f"y = AveragePool <{w}, count_include_pad = 1> (x)" for w in WINDOWS),
    *(f"y = AveragePool <{w}> (x)" for w in WINDOWS[:2]),
    *(
        f"y = {op} <kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1> (x)"
        for op in ("MaxPool", "AveragePool")
    ),
    *(f'y = Resize <{r}> (x, "", "", i2_4_{s})' for r in RESIZES for s in ("14_20", "9_4")),
    *(
        f"y = Reduce{kind} <keepdims = {keep}> (x, {axes})"
        for kind, axes in (("Mean", "i2_3"), ("Sum", "i1"), ("Max", "im1"), ("L2", "i0_2"))
        for keep in (0, 1)
    ),
    *(f"y = {op} <axis = {axis}> (x)" for op in ("Softmax", "LogSoftmax") for axis in (1, 2, -1)),
    *(f"y = ArgMax <axis = {axis}, keepdims = {axis % 2}> (x)" for axis in (1, 2)),
    *(f"y = Transpose <perm = {p}> (x)" for p in ([0, 2, 3, 1], [0, 3, 1, 2], [3, 1, 0, 2])),
    *(f"y = Concat <axis = {axis}> (x, w2_4_7_10, x)" for axis in (1, -1)),
    "a, y = Split <axis = 1> (x, i1_3)",
    "y = Slice (x, i1_m5, i3_99, i1_3)",
    "y = Slice (x, i1_m1, i7_m99, i2_3, i2_m3)",
    "y = Gather <axis = 1> (x, i3_m1_0)",
    "a = ArgMax <axis = 2> (x) y = GatherElements <axis = 2> (x, a)",
    *(
        f'a = Concat <axis = 1> (x, w2_4_7_10) y = DepthToSpace <blocksize = 2, mode = "{m}"> (a)'
        for m in ("DCR", "CRD")
    ),
    "y = Pad (x, i0_1_2_0_0_0_1_3)",
    "y = Pad (x, i0_0_2_0_0_0_1_3, w)",
    'y = Pad <mode = "reflect"> (x, i0_0_2_1_0_0_1_3)',
    "y = Tile (x, i1_2_1_3)",
    "a = Expand (x, i3_1_1_1_1) y = Neg (a)",
    "a = Abs (w) b = Neg (a) y = Clip (x, b, a)",
    "a = Shape (x) b = Slice (a, i0, i2) c = Concat <axis = 0> (b, im1) y = Reshape (x, c)",
    "y = MatMul (x, w10_3)",
    "a = Transpose <perm = [0, 1, 3, 2]> (x) y = MatMul (a, x)",
    "y = MatMul (x, w10)",
    "a = Flatten (x) y = Gemm <transB = 1> (a, w5_280, w5)",
    "a = Flatten (x) y = Gemm <transA = 1, alpha = 0.5, beta = 2.0> (a, w2_3, w1_3)",
    "y = LayerNormalization (x, w10, w10)",
    "y = InstanceNormalization (x, w4, w4)",
    "v = Abs (w4) y = BatchNormalization (x, w4, w4, w4, v)",
]


def write(path, body):
    text = f'<ir_version: 9, opset_import: ["": 20]> g (float[2, 4, 7, 10] x) => (y) {{ {body} }}'
    model, random = onnx.parser.parse_model(text), np.random.default_rng(0)
    for name in sorted({name for node in model.graph.node for name in node.input}):
        numbers = [int(part) for part in name[1:].replace("m", "-").split("_") if part]
        if name.startswith(("w", "i")):
            values = random.standard_normal(numbers, np.float32) if "w" in name else numbers
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(values), name))
    onnx.save(onnx.shape_inference.infer_shapes(model, data_prop=True), path)
    return path


def in_litert(path, x):
    target = Target(find_record(Backend, "litert"), Request(), Artifact(path, path.parent))
    with closing(target.compile().open()) as runner:
        return runner.run({"x": x})["y"]


def in_torch(path, x):
    (y,) = GraphModule(FixedGraph(path), "a test")(torch.from_numpy(x))
    return y.numpy()


@pytest.mark.parametrize("run", [in_litert, in_torch])
def test_each_operator(run, tmp_path):
    x, wrong = np.random.default_rng(1).standard_normal((2, 4, 7, 10), np.float32), []
    for body in BODIES:
        path = write(tmp_path / "net.onnx", body)
        (wanted,) = onnxruntime.InferenceSession(path).run(None, {"x": x})
        try:
            np.testing.assert_allclose(run(path, x), wanted, 1e-4, 2e-5, strict=True)
        except Exception as error:
            wrong.append(f"{body}: {error}")
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize("run", [in_litert, in_torch])
@pytest.mark.parametrize(
    ("body", "named"),
    [
        ("y = Hardmax (x)", r"operators: Hardmax \(node 'y'\)"),
        ('y = Resize (x, "", "", i2_8_7_10)', "Resize of more than height and width"),
        ("y = AveragePool <kernel_shape = [2, 2], dilations = [2, 2]> (x)", "with dilations"),
    ],
)
def test_what_it_lacks_is_named(run, body, named, tmp_path):
    with pytest.raises(RequestError, match=named):
        run(write(tmp_path / "net.onnx", body), np.zeros((2, 4, 7, 10), np.float32))
