"""Building, on strict fakes of TensorRT 8.6, 10 and 11."""

import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import onnx
import pytest

import graphport
from graphport import GraphportError, RequestError, UnavailableError
from support import PHOTOS, graphs, recipe, scrfd, yolo_world
from support.running import contents, forge, operators, statuses

RANGES = {"backend": "tensorrt", "size": "8..64", "batch": "1..4"}
every_release = pytest.mark.parametrize("major", [8, 10, 11])


@every_release
def test_the_options_reach_the_builder(major, machine, plain, out, tmp_path):
    fake = machine(major)
    graphport.convert(plain, out, workspace=0, **RANGES)
    usual = fake.builds[-1]
    assert (usual.flags, usual.workspace, usual.device) == (set(), None, 0)
    assert usual.profile == {"x": ((1, 3, 8, 8), (1, 3, 64, 64), (4, 3, 64, 64))}
    assert (out / "tensorrt/model.engine").read_bytes() == usual.engine

    cache = tmp_path / "new/timings"
    options = {"opt_size": "16x32", "opt_batch": 3, "workspace": "1.5G", "optimization_level": 0}
    options |= {"tf32": True, "hardware_compatibility": "ampere-plus", "version_compatible": True}
    for _ in range(2):
        graphport.convert(plain, out, device_id=1, timing_cache=cache, **options, **RANGES)
    assert cache.read_bytes() == b"tt"  # the fake adds one for each build
    # A bundle passes on what shapes the engine, and nothing that names this machine's things.
    graphport.convert(out, tmp_path / "again")
    assert cache.read_bytes() == b"tt"
    for build, device in zip(fake.builds[-2:], (1, 0), strict=True):
        assert build.profile["x"][1] == (3, 3, 16, 32)
        assert (build.workspace, build.device) == (3 << 29, device)
        assert build.flags == {"TF32", "VERSION_COMPATIBLE"}
        assert build.config.builder_optimization_level == 0
        assert build.config.hardware_compatibility_level.name == "AMPERE_PLUS"


def test_a_version_compatible_engine_holds_the_parsers_plugins(machine, tmp_path, out):
    fake = machine(8)
    text = """m (float[1, 2, 8, 8] x) => (float[1, 2, 1, 1] y)
        <float[1, 4] box = {1, 1, 5, 5}, int64[1] image = {0}> { y = RoiAlign (x, box, image) }"""
    source = graphs.write(tmp_path / "m.onnx", text)
    for options in ({}, {"version_compatible": True}, {"hardware_compatibility": "ampere-plus"}):
        graphport.convert(source, out, backend="tensorrt", verify=False, **options)
    assert [(each.parser_flags, each.config.plugins_to_serialize) for each in fake.builds] == [
        (set(), []),
        ({"NATIVE_INSTANCENORM"}, ["libnvinfer_vc_plugin.so"]),
        ({"NATIVE_INSTANCENORM"}, []),
    ]


def test_an_engines_name_is_kept_in_the_manifest_and_stays_plain(machine, plain, out):
    machine(10)
    graphport.convert(plain, out, engine_name="net.plan", **RANGES)
    assert os.listdir(out / "tensorrt") == ["net.plan"]
    assert graphport.load(out)(np.ones((1, 3, 8, 8), np.float32))["y"].tolist() == [[4, 4, 4]]
    forge(out, lambda manifest: manifest["backends"][0]["built"].update(engine="../net.plan"))
    with pytest.raises(RequestError, match="cannot be"):
        graphport.load(out)


@every_release
@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_precision_is_in_the_graph(major, precision, machine, lab, pictures, out):
    fake = machine(major)
    options = {"precision": precision, "images": pictures, "verify": False}
    graphport.convert("toy:plain", out, backend="tensorrt", **options)
    (build,) = fake.builds
    graph = build.model.graph
    kinds = {tensor.name: tensor.data_type for tensor in graph.initializer}
    makers = {node.output[0]: node for node in graph.node}
    weights = [node.input[1] for node in graph.node if node.op_type == "Conv"]
    if precision == "fp16":
        assert {kinds[name] for name in weights} == {onnx.TensorProto.FLOAT16}
    else:
        pairs = [(makers[makers[name].input[0]], makers[name]) for name in weights]
        assert {(kinds[q.input[0]], q.op_type, dq.op_type) for q, dq in pairs} == {
            (onnx.TensorProto.FLOAT, "QuantizeLinear", "DequantizeLinear")
        }
    if major > 8:
        assert (build.kind, build.flags) == ({"STRONGLY_TYPED"}, set())
    elif precision == "int8":
        assert build.flags == {"INT8"}
    else:
        assert build.flags == {"FP16", "PREFER_PRECISION_CONSTRAINTS"}
        held = {layer._node.op_type for layer in build.layers if layer.precision is not None}
        assert "Softmax" in held
        assert not held & {"Conv", "Cast"}


@every_release
def test_each_step_of_a_build_may_fail(major, machine, plain, out, tmp_path):
    fake = machine(major)
    before = contents(graphport.convert(plain, out, **RANGES).path)
    for name, status in (
        ("Builder", 3),
        ("parse_from_file", 1),
        ("add_optimization_profile", 2),
        ("set_timing_cache", 2),
        ("build_serialized_network", 1),
        ("deserialize_cuda_engine", 3),
    ):
        fake.faults.failing = name
        with pytest.raises(GraphportError, match=f"{name} went wrong") as caught:
            graphport.convert(plain, out, timing_cache=tmp_path / "cache", **RANGES)
        assert caught.value.exit_status == status
        assert ("Node '" in caught.value.cause) == (name == "parse_from_file")
        assert contents(out) == before
        assert fake.cuda.held == 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"batch": "dynamic"}, "the batch has none"),
        ({"size": None}, "the axis h has none"),
        ({"engine_name": "model.onnx"}, "--engine-name cannot be"),
        ({"profile": "y=1..2"}, "names 'y', which is not an input"),
        ({"profile": "n=4..2"}, "min <= opt <= max"),
        ({"profile": "n=1..9"}, "beyond the graph"),
        ({"profile": "x=1x3x8..4x3x8"}, r"x is \[n, 3, h, w\]"),
        ({"profile": "x=1x1x8x8..4x3x8x8"}, r"x is \[n, 3, h, w\]"),
        ({"opt_batch": 5}, "--opt-batch asks for 5"),
        ({"opt_size": 128}, "--opt-size asks for 128"),
        ({"workspace": "lots"}, "a size such as"),
        ({"device_id": 2}, "no GPU 2"),
        ({"target_gpu": "sm89"}, "is for TensorRT-RTX"),
        ({"hardware_compatibility": "same-compute-capability"}, "10.3.0 has no --hardware"),
        ({"efficient_nms": True}, "is for a detector"),
        ({"tensorrt_version": "8.5"}, "not supported"),
    ],
)
def test_a_wrong_request(options, cause, machine, plain, out):
    fake = machine(10)
    with pytest.raises(RequestError, match=cause):
        graphport.convert(plain, out, **RANGES | options)
    assert not fake.builds
    assert not out.exists()


def test_an_axis_of_texts_with_no_end_is_refused_before_the_export(machine, tmp_path, out):
    machine(10)
    np.save(texts := tmp_path / "texts.npy", recipe.text_features(2, yolo_world.TEXT_WIDTH))
    options = {"texts": "a,b", "text_embeddings": texts, "runtime_texts": True, "size": 64}
    with pytest.raises(RequestError, match="the axis texts has none") as caught:
        graphport.convert(yolo_world.save(tmp_path / "m.pth"), out, backend="tensorrt", **options)
    assert caught.value.stage == "request"


def test_a_bundles_profile_can_be_taken_back(machine, plain, out, tmp_path):
    fake = machine(11)
    graphport.convert(plain, out, profile="n=1..2..3", verify=False, **RANGES)
    assert [shape[0] for shape in fake.builds[-1].profile["x"]] == [1, 2, 3]
    with pytest.raises(RequestError, match="--profile none"):
        graphport.convert(out, tmp_path / "again", batch="1..2")
    assert graphport.convert(out, tmp_path / "again", batch="1..2", profile="none").verified


def test_a_file_that_is_no_timing_cache_is_left_alone(machine, plain, out):
    machine(10)
    before = plain.read_bytes()
    with pytest.raises(RequestError, match="is not a timing cache"):
        graphport.convert(plain, out, timing_cache=plain, **RANGES)
    assert plain.read_bytes() == before


def test_something_is_missing(machine, no_tensorrt, plain, out, site):
    with pytest.raises(UnavailableError, match=r"not installed(.|\n)*tensorrt-cu12"):
        graphport.convert(plain, out, **RANGES)
    del sys.modules["tensorrt"]
    (site / "tensorrt.py").write_text("raise ImportError('libnvinfer.so.10: no such file')")
    with pytest.raises(UnavailableError, match=r"tensorrt is broken.*libnvinfer"):
        graphport.convert(plain, out, **RANGES)
    machine(10, gpus=0)
    with pytest.raises(
        UnavailableError, match=r"needs a GPU.*InsufficientDriver(.|\n)*prepare-only"
    ):
        graphport.convert(plain, out, **RANGES)
    with pytest.raises(UnavailableError, match=r"8\.6 was asked for"):
        graphport.convert(plain, out, tensorrt_version="8.6", **RANGES)
    assert not out.exists()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("(float[2, 2] x) => (float y) { [solver] y = Det (x) }", r"'solver' \(Det\)"),
        (
            "(float[4000] x) => (float[k] y) <int64[1] k = {3841}> { [best] y, i = TopK (x, k) }",
            r"'best' \(TopK\) takes the best 3841",
        ),
    ],
)
def test_what_cannot_be_built_is_refused_by_its_node(text, cause, machine, tmp_path, out):
    fake = machine(11)
    with pytest.raises(RequestError, match=cause):
        graphport.convert(graphs.write(tmp_path / "m.onnx", f"m {text}"), out, backend="tensorrt")
    assert not fake.builds


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler for a stand-in library")
def test_a_library_of_plugins(machine, tmp_path, out):
    fake = machine(10)
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 13, "mmdeploy" : 1]> '
        "m (float[1, 4] x) => (float[1, 4] y) { [nms] y = mmdeploy.TRTBatchedNMS (x) }"
    )
    onnx.save(model, source := tmp_path / "m.onnx")
    with pytest.raises(
        UnavailableError, match=r"'nms' \(mmdeploy::TRTBatchedNMS\)(.|\n)*--tensorrt-plugin"
    ):
        graphport.convert(source, out, backend="tensorrt")
    with pytest.raises(UnavailableError, match="cannot be loaded"):
        graphport.convert(source, out, backend="tensorrt", tensorrt_plugin=source)

    library = tmp_path / "libops.so"
    subprocess.run(["cc", "-shared", "-o", library, "-x", "c", os.devnull], check=True)
    fake.plugins.append("TRTBatchedNMS")
    bundle = graphport.convert(source, out, backend="tensorrt", tensorrt_plugin=library)
    assert not bundle.verified  # nothing else can run the source
    assert bundle.manifest.backends[0].built["plugins"] == ["libops.so"]
    # A bundle cannot make `load` run a library.
    fake.faults.failing = "deserialize_cuda_engine"
    with pytest.raises(UnavailableError, match=r"built with libops\.so: give --tensorrt-plugin"):
        graphport.load(bundle)


@pytest.fixture
def _ctrl_c_is_heard():
    """A shell's background jobs ignore it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("_ctrl_c_is_heard")
@pytest.mark.parametrize("major", [10, 11])
def test_ctrl_c_cancels_the_build(major, machine, plain, out):
    fake = machine(major)

    def on_step():
        if fake.builds[0].step == 2:
            os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.1)

    fake.on_step = on_step
    with pytest.raises(KeyboardInterrupt):
        graphport.convert(plain, out, **RANGES)
    assert fake.builds[0].step < 49
    assert not out.exists()


@pytest.fixture(scope="module")
def faces(tmp_path_factory):
    """SCRFD without keypoints, as a bundle."""
    folder = tmp_path_factory.mktemp("faces")
    weights = scrfd.state_dict(scrfd.key_shapes("scrfd_500m"), scrfd.GAINS["scrfd_500m"])
    for name in weights:  # so that no box has crossed corners, as with trained weights
        if "stride_reg" in name or "scales" in name:
            weights[name] = weights[name].abs()
    source = scrfd.save(folder / "model.pth", weights, scrfd.model_config("scrfd_500m"))
    options = {"size": 64, "batch": "1..3", "max_detections": 60, "score_threshold": 0.45}
    return graphport.convert(source, folder / "out", verify=False, **options)


@pytest.mark.parametrize(
    ("version", "operator"), [("8.6", "Loop"), ("10.0", "Loop"), ("10.1", "NonMaxSuppression")]
)
def test_early_releases_get_the_nms_of_fixed_shapes(version, operator, faces, out):
    options = {"prepare_only": True, "tensorrt_version": version, "verify": False}
    bundle = graphport.convert(faces, out, backend="tensorrt", **options)
    assert operators(bundle.model) & {"Loop", "NonMaxSuppression"} == {operator}


def test_the_standard_nms_stays_within_what_8_6_has(machine, faces, out):
    machine(8)
    bundle = graphport.convert(faces, out, backend="tensorrt", nms="standard")
    assert bundle.verified
    assert "NonMaxSuppression" in operators(bundle.model)
    assert bundle.manifest.description["selection"]["max_candidates"] == 3840
    assert any("3840 best candidates" in note for note in bundle.manifest.notes)
    with pytest.raises(RequestError, match="3840 candidates at most"):
        graphport.convert(faces, out, backend="tensorrt", max_candidates=5000)


def test_efficient_nms(machine, faces, detector, out):
    fake = machine(8)
    bundle = graphport.convert(faces, out, backend="tensorrt", efficient_nms=True)
    assert set(statuses(bundle).values()) == {"passed"}
    (plugin,) = (n for n in onnx.load(bundle.model).graph.node if n.op_type == "EfficientNMS_TRT")
    assert onnx.helper.get_node_attr_value(plugin, "score_threshold") == pytest.approx(0.45)
    assert "NonMaxSuppression" not in operators(bundle.model)
    found, wanted = (graphport.load(each)(PHOTOS[0]) for each in (bundle, faces))
    assert 0 < len(found) < 60
    np.testing.assert_allclose(found.boxes, wanted.boxes, atol=1e-4)
    np.testing.assert_allclose(found.scores, wanted.scores, atol=1e-6)

    options = {"backend": "tensorrt", "efficient_nms": True, "batch": 1, "size": 64}
    with pytest.raises(RequestError, match="cannot give keypoints"):
        graphport.convert(detector, out, **options)
    with pytest.raises(RequestError, match="cannot do a limit for each class"):
        graphport.convert(faces, out, max_per_class=5, **options)
    with pytest.raises(RequestError, match="does not end with NMS"):
        graphport.convert(faces, out, iou_threshold=1, **options)
    fake.plugins.clear()
    with pytest.raises(UnavailableError, match=r"EfficientNMS_TRT.*needs a plugin"):
        graphport.convert(faces, out, **options)
