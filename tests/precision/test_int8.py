"""INT8 on small graphs: the form of Q/DQ, the search, and failing."""

import json
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

import graphport
from support import reduced
from support.running import cli, contents, run_onnx, statuses

SHAPE = (1, 8, 12, 12)
SAMPLE = np.float32(np.random.default_rng(9).standard_normal(SHAPE))


@pytest.fixture
def inputs(tmp_path):
    return reduced.arrays(tmp_path / "inputs", x=SHAPE)


@pytest.fixture
def chain(tmp_path):
    return reduced.chain(tmp_path / "chain.onnx")


def kernels(model, folder):
    """What ONNX Runtime makes of the file when it loads it."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(folder / "loaded.onnx")
    onnxruntime.InferenceSession(str(model), options, providers=["CPUExecutionProvider"])
    return Counter(node.op_type for node in onnx.load(folder / "loaded.onnx").graph.node)


def loss(source, bundle, *feeds):
    return reduced.lost_variance(*(run_onnx(path, *feeds)["y"] for path in (source, bundle.model)))


def test_a_tame_network_runs_in_integer_kernels_throughout(chain, inputs, tmp_path, out):
    bundle = graphport.convert(chain, out, precision="int8", images=inputs)
    budget = bundle.manifest.budget
    (measured,) = budget.measurements
    assert bundle.verified
    assert (budget.share, budget.float_layers) == (100, {})
    assert (budget.calibration_samples, measured.inputs) == (4, 8)
    assert measured.interval[0] < measured.drop < measured.interval[1]
    each = sorted(loss(chain, bundle, np.load(path)["x"]) for path in inputs.iterdir())
    assert 0.9 * np.mean(each[:8]) < measured.drop < 1.1 * np.mean(each[-8:])
    assert kernels(bundle.model, tmp_path)["QLinearConv"] == 5
    assert not kernels(out / "source/network.onnx", tmp_path)["QLinearConv"]


@pytest.mark.parametrize(
    ("options", "peak"), [({}, 64), ({"full_range": True}, 127), ({"backend": "strictcard"}, 127)]
)
def test_weights_cannot_saturate_a_cpu_without_vnni(options, peak, lab, chain, inputs, out):
    """There, two products with a uint8 must fit 16 bits."""
    options = {"precision": "int8", "images": inputs, "verify": False, **options}
    stored = onnx.load(graphport.convert(chain, out, **options).model).graph.initializer
    weights = [numpy_helper.to_array(each) for each in stored if len(each.dims) == 4]
    assert {(each.dtype.name, np.abs(each).max()) for each in weights} == {("int8", peak)}


def test_an_outlier_layer_alone_returns_to_float(inputs, tmp_path, out):
    source = reduced.chain(tmp_path / "a.onnx", outlier=300)
    options = {"precision": "int8", "images": inputs}
    assert loss(source, graphport.convert(source, out, verify=False, **options), SAMPLE) > 10

    flags = ["--precision", "int8", "--images", inputs, "--no-simplify"]
    summary = cli(source, "-o", out, *flags, "--verbose").stdout
    assert "INT8 loses" in summary.splitlines()[1]
    bundle = graphport.Bundle(out)
    assert bundle.manifest.budget.float_layers == {"third": "costs accuracy"}
    assert loss(source, bundle, SAMPLE) < 1
    assert kernels(bundle.model, tmp_path)["QLinearConv"] == 4
    for part in ("80.0% of the multiply-accumulates", "third (costs accuracy)", "95% interval is"):
        assert part in " ".join(summary.split())


def test_a_float_layer_between_quantized_ones_is_not_quantized_on_loading(
    chain, inputs, tmp_path, out
):
    bundle = graphport.convert(chain, out, precision="int8", images=inputs, keep_float="fourth")
    assert kernels(bundle.model, tmp_path)["QLinearConv"] == 4


@pytest.mark.parametrize("backend", ["onnxruntime", "strictcard"])
def test_uneven_channels_are_equalized_and_stay_quantized(backend, lab, inputs, tmp_path, out):
    gains = np.geomspace(1, 200, 8).reshape(8, 1, 1, 1)
    text = """g (float[1, 8, 12, 12] x) => (float[1, 8, 12, 12] y) {
        a = Conv (x, w0, b0)  b = Relu (a)  c = Conv <group = 8, pads = [1, 1, 1, 1]> (b, w1)
        y = Conv (c, w2)
    }"""
    weights = {"w0": reduced.noise(8, 8, 1, 1) * gains, "w1": reduced.noise(8, 1, 3, 3) / gains}
    others = {"b0": gains.ravel() / 4, "w2": reduced.noise(8, 8, 1, 1, seed=1)}
    source = reduced.write(tmp_path / "a.onnx", text, **weights, **others)
    options = {"precision": "int8", "images": inputs, "backend": backend, "min_share": 100}
    bundle = graphport.convert(source, out, **options)
    assert bundle.manifest.budget.method == "equalized"
    assert loss(source, bundle, SAMPLE) < 1
    with pytest.raises(graphport.VerificationError, match="INT8 loses too much accuracy"):
        graphport.convert(source, out, calibration_method="minmax", **options)


def test_the_form_follows_the_capabilities(lab, chain, inputs, out):
    bundle = graphport.convert(chain, out, precision="int8", images=inputs, backend="strictcard")
    assert [each.backend for each in bundle.manifest.budget.measurements][-1] == "strictcard"
    graph = onnx.load(bundle.model).graph
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    makers = {node.output[0]: node for node in graph.node}
    for node in graph.node:
        if node.op_type.endswith("Linear"):
            assert constants[node.input[2]].dtype == np.int8
            assert not constants[node.input[2]].any()
        if node.op_type == "Conv":
            assert makers[node.input[0]].op_type == "DequantizeLinear"
            assert constants[makers[node.input[1]].input[1]].shape == (8,)
            assert constants[node.input[2]].dtype == np.float32


def test_scores_that_share_an_output_with_pixels_are_not_lost(inputs, tmp_path, out):
    text = """g (float[1, 8, 12, 12] x) => (float[1, 8, 12, 12] y) {
        a = Conv (x, w0)  t = Tanh (a)  b = Conv (t, w1)  boxes = Add (b, grid)
        u = Mul (t, spike)  v = Abs (u)  [scoring] s = Conv (v, w2)  scores = Sigmoid (s)
        y = Concat <axis = 1> (boxes, scores)
    }"""
    spike = np.reshape([3000, *[1] * 7], (8, 1, 1))
    weights = {"w0": reduced.noise(8, 8, 1, 1), "w1": reduced.noise(4, 8, 1, 1)}
    weights |= {"w2": reduced.noise(4, 8, 1, 1, seed=1) * (spike == 1), "spike": spike}
    source = reduced.write(tmp_path / "a.onnx", text, grid=np.arange(12) * 50, **weights)
    bundle = graphport.convert(source, out, precision="int8", images=inputs)
    assert "scoring" in bundle.manifest.budget.float_layers
    scores = (run_onnx(path, SAMPLE)["y"][:, 4:] for path in (source, bundle.model))
    assert reduced.lost_variance(*scores) < 1


def test_a_budget_that_never_ran_is_not_forgotten(chain, inputs, out):
    graphport.convert(chain, out, precision="int8", images=inputs, verify=False)
    assert "budget check cannot decide" in cli("verify", out, status=1).stderr


def test_two_live_operands_and_the_count_of_work(tmp_path, out):
    text = """g (float[1, 6, 16] x, float[1, 5, 16] texts) => (float[1, 6, 5] y, float[1, 6, 5] z) {
        a = MatMul (x, w)  t = Transpose <perm = [0, 2, 1]> (texts)  y = MatMul (a, t)
        [sum] z = Einsum <equation = "bnd,bkd->bnk"> (x, texts)
    }"""
    source = reduced.write(tmp_path / "a.onnx", text, w=reduced.noise(16, 16))
    inputs = reduced.arrays(tmp_path / "inputs", 24, x=(1, 6, 16), texts=(1, 5, 16))
    bundle = graphport.convert(source, out, precision="int8", images=inputs)
    assert bundle.manifest.budget.float_layers == {"sum": "has no INT8 form"}
    assert bundle.manifest.budget.share == pytest.approx(100 * (16 + 5) / (16 + 5 + 5), abs=0.01)
    assert 0 < loss(source, bundle, *np.load(inputs / "0.npz").values()) < 1


@pytest.mark.parametrize("backend", ["onnxruntime", "strictcard"])
def test_each_kind_of_layer_keeps_its_channels_and_its_bias(backend, lab, inputs, tmp_path, out):
    """Channels differ a thousandfold, so a scale on the wrong axis would lose the quiet ones."""
    text = """g (float[1, 8, 12, 12] x) => (
        float[1, 4, 12, 12] up, float[96, 4] plain, float[96, 4] turned, float[1, 4, 12, 12] z
    ) {
        u = ConvTranspose (x, w0)  up = Div (u, gains3)
        shape = Constant <value = int64[2] {96, 12}> ()  rows = Reshape (x, shape)
        p = Gemm <beta = 2.0> (rows, w1, gains)  plain = Div (p, gains)
        t = Gemm <transB = 1> (rows, w2)  turned = Div (t, gains)
        c = Conv (x, w3, b3)  z = Relu (c)
    }"""
    # Only a float output keeps such channels apart.
    gains = np.geomspace(1, 1000 if backend == "strictcard" else 2, 4)
    weights = {"w0": reduced.noise(8, 4, 1, 1) * gains[:, None, None], "gains": gains}
    weights |= {"w1": reduced.noise(12, 4) * gains, "w2": reduced.noise(4, 12) * gains[:, None]}
    # The first channel is all bias, which overflows 32 bits at the scale of its weights.
    weights |= {"w3": reduced.noise(4, 8, 1, 1) * np.reshape([1e-9, 1, 1, 1], (4, 1, 1, 1))}
    weights |= {"b3": np.full(4, 2.0), "gains3": gains[:, None, None]}
    source = reduced.write(tmp_path / "a.onnx", text, **weights)
    options = {"precision": "int8", "images": inputs, "backend": backend, "verify": False}
    bundle = graphport.convert(source, out, simplify=False, **options)
    assert bundle.manifest.budget.share == 100
    before, after = (run_onnx(path, SAMPLE) for path in (source, bundle.model))
    assert all(0 < reduced.lost_variance(before[name], after[name]) < 1 for name in before)


def test_opset_11_is_raised_unless_it_was_asked_for(inputs, tmp_path, out):
    source = reduced.chain(tmp_path / "old.onnx", opset=11)
    manifest = graphport.convert(source, out, precision="int8", images=inputs).manifest
    assert manifest.opset == 13
    assert any("needs opset 13" in note for note in manifest.notes)
    with pytest.raises(graphport.RequestError, match="needs opset 13"):
        graphport.convert(source, out, precision="int8", images=inputs, opset=11)


def test_untypical_calibration_fails_and_leaves_the_earlier_bundle(chain, inputs, tmp_path, out):
    faint = reduced.arrays(tmp_path / "faint", gain=0.05, seed=1, x=SHAPE)
    graphport.write_dataset(chain, tmp_path / "faint.h5", images=faint, format="tensorrt-h5")
    before = contents(graphport.convert(chain, out).path)
    with pytest.raises(graphport.VerificationError, match=r"from 100.00 to.*best of \d attempts"):
        graphport.convert(
            chain, out, precision="int8", calibration=tmp_path / "faint.h5", images=inputs
        )
    assert contents(out) == before
    with pytest.raises(graphport.VerificationError, match="int8 outputs check failed"):
        graphport.convert(chain, out, precision="int8", calibration=tmp_path / "faint.h5")


def test_the_budget_is_held_on_the_backend_itself(lab, monkeypatch, chain, inputs, out):
    monkeypatch.setenv("LAB_CARD_GAIN", "1.3")
    with pytest.raises(graphport.VerificationError, match="budget check failed on strictcard"):
        graphport.convert(chain, out, precision="int8", images=inputs, backend="strictcard")
    assert not out.exists()


def test_after_a_miss_on_the_backend_the_search_goes_on(lab, monkeypatch, chain, inputs, out):
    options = {"precision": "int8", "images": inputs, "backend": "strictcard", "max_drop": 0.18}
    assert graphport.convert(chain, out, **options).manifest.budget.share == 100
    monkeypatch.setenv("LAB_CARD_GAIN", "1.03")  # which costs about 0.1
    bundle = graphport.convert(chain, out, **options)
    budget = bundle.manifest.budget
    assert bundle.verified
    assert budget.attempts[0].drop > 0.18 >= budget.measurements[-1].drop
    assert budget.attempts[0].share == 100 > budget.share
    assert [each.backend for each in budget.measurements] == ["strictcard"]
    assert (out / "strictcard/model.card").read_bytes() == bundle.model.read_bytes()


@pytest.mark.parametrize(("precision", "wrong"), [("int8", "1.5"), ("fp16", "1.05")])
def test_verify_allows_other_rounding_and_no_more(
    precision, wrong, lab, monkeypatch, chain, inputs, out
):
    graphport.convert(chain, out, precision=precision, images=inputs, backend="strictcard")
    monkeypatch.setenv("LAB_CARD_GAIN", "1.003")
    assert json.loads(cli("verify", out, "--json").stdout)["verified"]
    monkeypatch.setenv("LAB_CARD_GAIN", wrong)
    assert f"{precision} outputs check failed" in cli("verify", out, status=1).stderr


def test_a_reduced_bundle_is_a_source_once_a_precision_is_named(chain, inputs, tmp_path, out):
    first = graphport.convert(chain, tmp_path / "int8", precision="int8", images=inputs)
    with pytest.raises(graphport.RequestError, match="precision must be named"):
        graphport.convert(first, out)
    again = graphport.convert(first, out, precision="fp32")
    assert (again.manifest.precision, statuses(again)["source"]) == ("fp32", "passed")
    assert loss(chain, again, SAMPLE) < 1e-8


def test_a_network_with_nothing_to_quantize(plain, tmp_path, out):
    inputs = reduced.arrays(tmp_path / "inputs", x=(1, 3, 4, 4))
    with pytest.raises(graphport.VerificationError, match="Only 0% of this network"):
        graphport.convert(plain, out, precision="int8", images=inputs)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_drop": 2}, "--max-drop has no effect at fp32"),
        ({"seed": 2, "count": 4}, "--seed, --count have no effect at fp32"),
        ({"precision": "fp16", "count": 4}, "--count has no effect at fp16"),
        ({"precision": "fp16", "full_range": True}, "--full-range has no effect at fp16"),
        ({"precision": "fp16", "verify": False, "max_drop": 2}, "no effect with --no-verify"),
        ({"precision": "int8"}, "Calibration needs"),
        ({"precision": "int8", "max_drop": -1}, "--max-drop cannot be"),
    ],
)
def test_no_option_is_ignored(options, message, chain, out):
    with pytest.raises(graphport.RequestError, match=message):
        graphport.convert(chain, out, **options)
    assert not out.exists()
