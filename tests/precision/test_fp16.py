"""FP16, beside onnx's reference evaluator, which really computes in float16."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import graphport
from support import reduced
from support.running import run_onnx, statuses

SHAPE = (1, 4, 8, 8)
SAMPLE = np.float32(np.random.default_rng(9).standard_normal(SHAPE))


def between_convolutions(path, middle, **constants):
    text = f"""g (float[1, 4, 8, 8] x) => (float[1, 4, 8, 8] y) {{
        a = Conv (x, w0)
        {middle}
        y = Conv (b, w1)
    }}"""
    weights = {f"w{n}": reduced.noise(4, 4, 1, 1, seed=n) for n in range(2)}
    return reduced.write(path, text, **weights, **constants)


def in_true_fp16(bundle):
    return ReferenceEvaluator(str(bundle.model)).run(None, {"x": SAMPLE})[0]


@pytest.fixture
def inputs(tmp_path):
    return reduced.arrays(tmp_path / "inputs", x=SHAPE)


def test_weights_are_halved_and_the_ends_stay_float32(tmp_path, inputs, out):
    source = between_convolutions(tmp_path / "a.onnx", "b = Relu (a)")
    bundle = graphport.convert(source, out, precision="fp16", images=inputs)
    assert bundle.verified
    assert (bundle.manifest.budget.share, bundle.manifest.budget.float_layers) == (100, {})
    graph = onnx.load(bundle.model).graph
    assert {tensor.data_type for tensor in graph.initializer} == {onnx.TensorProto.FLOAT16}
    assert [node.op_type for node in graph.node] == ["Cast", "Conv", "Relu", "Conv", "Cast"]
    assert {s.dtype for s in (*bundle.manifest.inputs, *bundle.manifest.outputs)} == {"float32"}
    assert 0 < reduced.lost_variance(run_onnx(source, SAMPLE)["y"], in_true_fp16(bundle)) < 1e-3


@pytest.mark.parametrize(
    ("middle", "constants", "layers"),
    [
        (
            "big = Mul (a, k) square = Mul (big, big) b = Div (square, kk)",
            {"k": 300, "kk": 9e4},
            {"square", "b"},
        ),
        (
            "big = Mul (a, k) b = LayerNormalization (big, ones)",
            {"k": 300, "ones": np.ones(8)},
            {"b"},
        ),
        ("tiny = Mul (a, k) b = Div (tiny, k)", {"k": 1e-8}, {"tiny", "b"}),
    ],
    ids=["square", "inner square", "underflow"],
)
def test_layers_out_of_range_stay_in_fp32(middle, constants, layers, tmp_path, inputs, out):
    source = between_convolutions(tmp_path / "a.onnx", middle, **constants)
    bundle = graphport.convert(source, out, precision="fp16", images=inputs, simplify=False)
    assert set(bundle.manifest.budget.float_layers) >= layers
    assert bundle.manifest.budget.share >= 50
    assert reduced.lost_variance(run_onnx(source, SAMPLE)["y"], in_true_fp16(bundle)) < 1e-2


def test_rounding_that_a_cpu_would_hide_is_found_and_repaired(tmp_path, inputs, out):
    middle = "lifted = Add (a, k) b = Sub (lifted, k)"  # at 4096, FP16 counts in fours
    source = between_convolutions(tmp_path / "a.onnx", middle, k=4096)
    options = {"precision": "fp16", "images": inputs, "simplify": False}
    wanted = run_onnx(source, SAMPLE)["y"]
    unchecked = graphport.convert(source, out, verify=False, **options)
    assert reduced.lost_variance(wanted, in_true_fp16(unchecked)) > 10
    assert statuses(unchecked)["budget"] == "not run"

    bundle = graphport.convert(source, out, **options)
    assert set(bundle.manifest.budget.float_layers) == {"lifted", "b"}
    assert reduced.lost_variance(wanted, in_true_fp16(bundle)) < 1e-2


def test_with_no_inputs_it_claims_no_more_than_the_examples(plain, out):
    bundle = graphport.convert(plain, out, precision="fp16")
    assert bundle.verified
    assert "too few for an interval" in bundle.manifest.checks[-1].detail
    assert [each.interval for each in bundle.manifest.budget.measurements] == [None, None]
    assert any("--images" in note for note in bundle.manifest.notes)


@pytest.mark.parametrize("backend", ["onnxruntime", "owncard"])
def test_a_plain_file_with_nms_cannot_be_measured(backend, lab, tmp_path, out):
    text = """g (float[1, 6, 4] boxes, float[1, 1, 6] scores) => (int64[n, 3] kept) {
        most = Constant <value = int64[1] {3}> ()
        kept = NonMaxSuppression (boxes, scores, most)
    }"""
    source = reduced.write(tmp_path / "a.onnx", text)
    with pytest.raises(graphport.RequestError, match="holds NMS"):
        graphport.convert(source, out, precision="fp16", backend=backend)


def test_decoding_inside_a_plain_file_and_named_layers_stay_float(tmp_path, out):
    text = """g (float[1, 4, 8, 8] x) => (float[1, 4, 8, 8] y) {
        a = Conv (x, w)  [gate] b = Sigmoid (a)  c = Conv (b, w)  y = Add (c, corner)
    }"""
    source = reduced.write(tmp_path / "a.onnx", text, w=reduced.noise(4, 4, 1, 1), corner=1001.25)
    bundle = graphport.convert(source, out, precision="fp16", keep_float="Sigmoid")
    graph = onnx.shape_inference.infer_shapes(onnx.load(bundle.model)).graph
    types = {v.name: v.type.tensor_type.elem_type for v in (*graph.value_info, *graph.output)}
    halved = [n.op_type for n in graph.node if types[n.output[0]] == onnx.TensorProto.FLOAT16]
    assert halved == ["Cast", "Conv", "Cast", "Conv"]
    assert bundle.manifest.budget.float_layers == {"gate": "--keep-float"}
    with pytest.raises(graphport.RequestError, match="no such layer"):
        graphport.convert(source, out, precision="fp16", keep_float="Sigmod")
    with pytest.raises(graphport.RequestError, match="computes in fp16"):
        graphport.convert(
            bundle.model,
            tmp_path / "again",
            precision="int8",
            images=reduced.arrays(tmp_path / "arrays", x=(1, 4, 8, 8)),
        )
