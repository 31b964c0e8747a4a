"""What OpenVINO computes in, read from the IR and from its compiled model."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import graphport
from graphport import UnavailableError
from graphport.plugin import Backend, Request, find_record
from support import reduced
from support.running import run_onnx

SHAPE = (1, 8, 12, 12)
SAMPLE = np.float32(np.random.default_rng(9).standard_normal(SHAPE))


@pytest.fixture
def source(tmp_path):
    return reduced.chain(tmp_path / "chain.onnx")


@pytest.fixture
def convert(source, tmp_path, out):
    images = reduced.arrays(tmp_path / "inputs", x=SHAPE)
    return lambda **more: graphport.convert(source, out, backend="openvino", images=images, **more)


def layers(ov, bundle):
    return ov.Core().read_model(bundle.path / "openvino/model.xml").get_ordered_ops()


def types(ov, bundle, kind):
    found = [node for node in layers(ov, bundle) if node.get_type_name() == kind]
    return [node.get_output_element_type(0).get_type_name() for node in found]


def measured_on(bundle):
    return [(each.backend, each.emulated) for each in bundle.manifest.budget.measurements]


def test_fp32_keeps_every_bit_where_the_device_has_shorter_types(source, out, ov, pretend):
    seen = pretend("FP32", "FP16", "BF16", "INT8")
    graphport.convert(source, out, backend="openvino")
    assert {s["INFERENCE_PRECISION_HINT"] for s in seen} == {"f32"}
    stored = (out / "openvino/model.bin").read_bytes()
    weights = [tensor for tensor in onnx.load(source).graph.initializer if tensor.name[0] == "w"]
    assert [tensor.raw_data in stored for tensor in weights] == [True] * 5
    bare = ov.Core().compile_model(out / "openvino/model.xml", "CPU", {})
    assert bare.get_property("DYNAMIC_QUANTIZATION_GROUP_SIZE") == 0


def test_int8_runs_integer_kernels_and_is_measured_on_them(convert, ov, monkeypatch):
    models, real = [], ov.Core.compile_model
    monkeypatch.setattr(
        ov.Core, "compile_model", lambda *given: models.append(real(*given)) or models[-1]
    )
    bundle = convert(precision="int8")
    assert bundle.verified
    assert measured_on(bundle) == [("openvino", False)]
    assert len(models) == 1  # for the budget and for the comparison
    nodes = [node.get_rt_info() for node in models[-1].get_runtime_model().get_ops()]
    kernels = [node for node in nodes if node["layerType"].astype(str) == "Convolution"]
    assert [node["runtimePrecision"].astype(str) for node in kernels] == ["u8"] * 5


@pytest.mark.parametrize(("native", "hint"), [((), "f32"), (("FP16",), "dynamic")])
def test_fp16_keeps_the_layers_that_are_to_stay_in_float(native, hint, convert, ov, pretend):
    seen = pretend("FP32", *native)
    bundle = convert(precision="fp16", keep_float="third")
    assert types(ov, bundle, "Convolution") == ["f16", "f16", "f32", "f16", "f16"]
    assert {settings["INFERENCE_PRECISION_HINT"] for settings in seen} == {hint}
    assert measured_on(bundle) == [("onnxruntime", True), ("openvino", False)]
    assert any("no native FP16" in note for note in bundle.manifest.notes) == (not native)


def to_bf16(values):
    """Round to the nearest number with sixteen bits less, and a tie to the even one."""
    bits = np.float32(values).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)


def test_the_bf16_graph_rounds_inputs_weights_and_results(tmp_path, out):
    weights = np.float32(reduced.noise(12, 12))
    text = "g (float[1, 8, 12, 12] x) => (float[1, 8, 12, 12] y) {m = MatMul (x, w) y = Exp (m)}"
    source = reduced.write(tmp_path / "a.onnx", text, opset=11, w=weights)
    bundle = graphport.convert(source, out, backend="openvino", precision="bf16")
    expected = np.exp(to_bf16(to_bf16(SAMPLE) @ to_bf16(weights)))
    close = np.isclose(run_onnx(bundle.model, SAMPLE)["y"], expected, rtol=1e-5, atol=0)
    assert close.mean() > 0.99  # another order of the sums can tip a rounding
    assert np.isclose(run_onnx(source, SAMPLE)["y"], expected, rtol=1e-5, atol=0).mean() < 0.05
    (stored,) = onnx.load(bundle.model).graph.initializer
    assert stored.data_type == onnx.TensorProto.BFLOAT16
    assert np.array_equal(np.float32(numpy_helper.to_array(stored)), to_bf16(weights))


def test_bf16_on_a_device_without_it_is_built_and_not_run(convert, out, ov, pretend):
    pretend("FP32", "INT8")
    backend = find_record(Backend, "openvino")
    assert backend.availability(Request({"precision": "int8"})).can_run
    state = backend.availability(Request({"precision": "bf16"}))
    assert (state.can_compile, state.can_run) == (True, False)

    bundle = convert(precision="bf16", keep_float="third")
    assert types(ov, bundle, "Convolution") == ["bf16", "bf16", "f32", "bf16", "bf16"]
    assert len(types(ov, bundle, "Convert")) == 4
    assert measured_on(bundle) == [("onnxruntime", True)]
    assert bundle.manifest.budget.measurements[0].drop > 0
    (check,) = [check for check in bundle.manifest.checks if check.backend == "openvino"]
    assert (check.status, "no native BF16" in check.detail) == ("not run", True)
    with pytest.raises(UnavailableError, match="no native BF16"):
        graphport.load(out)


def test_bf16_keeps_the_budget_or_fails(convert):
    with pytest.raises(graphport.VerificationError, match="BF16 loses too much accuracy"):
        convert(precision="bf16", max_drop=1e-7)


def test_a_device_that_has_bf16_runs_the_types_in_the_ir(convert, pretend):
    seen = pretend("FP32", "BF16")
    assert measured_on(convert(precision="bf16")) == [("onnxruntime", True), ("openvino", False)]
    assert {settings["INFERENCE_PRECISION_HINT"] for settings in seen} == {"dynamic"}


def test_decoding_and_nms_stay_in_fp32_beside_bf16(detector, out, ov):
    options = {"precision": "bf16", "size": 64, "batch": 1, "verify": False}
    bundle = graphport.convert(detector.path, out, backend="openvino", **options)
    found = {}
    for node in layers(ov, bundle):
        for port in node.inputs()[:1]:
            element = port.get_element_type().get_type_name()
            found.setdefault(node.get_type_name(), set()).add(element)
    assert found["Convolution"] == found["GroupConvolution"] == found["Interpolate"] == {"bf16"}
    assert found["TopK"] == found["NonMaxSuppression"] == {"f32"}
