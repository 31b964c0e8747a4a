"""``onnx2tensorrt``, and ``deploy`` with a TensorRT config."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import graphport
from graphport import GraphportError
from graphport.plugin import Backend, find_record
from graphport_tensorrt._command import run
from support import PHOTOS, graphs
from support.deploy import INPUT_AXES, LOAD, deploy, deploy_config, seeded, write_config
from support.running import cli, contents, declared
from support.samples import write_h5

LOW, BEST, HIGH = [1, 3, 8, 8], [2, 3, 16, 32], [4, 3, 64, 64]
SHAPES = {"min_shape": LOW, "opt_shape": BEST, "max_shape": HIGH}


def config(shapes=None, **common):
    inputs = [{"input_shapes": shapes or {"input": SHAPES}}]
    return {"backend_config": {"type": "tensorrt", "common_config": common, "model_inputs": inputs}}


FORMS = {
    "1.x": config(max_workspace_size=1 << 30),
    "1.x, with a variable": config(max_workspace_size=1 << 30) | {"workspace": 1 << 30},
    "1.x, listed": config([SHAPES], max_workspace_size=1 << 30),
    "June 2021": f"""import tensorrt as trt
backend = 'tensorrt'
tensorrt_param = dict(
    log_level=trt.Logger.WARNING, fp16_mode=False, save_file='x.engine',
    opt_shape_dict=dict(input={[LOW, BEST, HIGH]}), max_workspace_size=1 << 30)""",
    "July 2021": f"""tensorrt_params = dict(
    shared_params=dict(fp16_mode=False, max_workspace_size=0),
    model_params=[dict(opt_shape_dict=dict(input={[LOW, BEST, HIGH]}),
                       max_workspace_size=2**30)])""",
}


@pytest.fixture
def source(tmp_path):
    model = onnx.load(
        graphs.write(
            tmp_path / "end2end.onnx",
            "m (float[n, 3, h, w] input) => (float[n, 4, h, w] y) { y = Conv (input, weights) }",
        )
    )
    weights = np.random.default_rng(0).standard_normal((4, 3, 1, 1), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "weights"))
    onnx.save(model, tmp_path / "end2end.onnx")
    return tmp_path / "end2end.onnx"


def onnx2tensorrt(values, source, *flags):
    path = source.with_name("deploy.py")
    path.write_text(values) if isinstance(values, str) else write_config(path, values)
    bundles = []
    shell = SimpleNamespace(program="convert", report=bundles.append)
    run([*map(str, (path, source, source.with_suffix(""), *flags))], shell)
    return bundles[0]


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_config(form, machine, source):
    fake, before = machine(10), source.read_bytes()
    bundle = onnx2tensorrt(FORMS[form], source, "--device-id", "1")
    (build,) = fake.builds
    assert build.profile == {"input": tuple(map(tuple, (LOW, BEST, HIGH)))}
    assert (build.workspace, build.device) == (1 << 30, 1)
    files = {str(name): data for name, data in contents(source.parent).items()}
    assert set(files) == {
        "deploy.py",
        source.name,
        "end2end.engine",
        "end2end.engine.manifest.json",
    }
    assert (files["end2end.engine"], files[source.name]) == (build.engine, before)
    assert bundle.verified
    assert graphport.load(bundle)(np.zeros(BEST, np.float32))["y"].shape == (2, 4, 16, 32)


def test_int8_from_mmdeploys_calibration_file(machine, source, tmp_path):
    fake = machine(8)
    samples = np.random.default_rng(0).standard_normal((12, 1, 3, 16, 32), np.float32)
    stored = write_h5(tmp_path / "calib.h5", "calib_data/end2end/input", list(samples))
    values = config(fp16_mode=True, int8_mode=True)
    bundle = onnx2tensorrt(values, source, "--calib-file", stored, "--max-drop", "5")
    assert bundle.manifest.precision == "int8"
    assert "DequantizeLinear" in {node.op_type for node in fake.builds[-1].model.graph.node}


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (config({"image": SHAPES}), "names 'image', which is not an input"),
        (config({"input": SHAPES | {"min_shape": [8, 3, 8, 8]}}), "min <= opt <= max"),
        (config({"input": {"min_shape": LOW}}), "a shape is missing"),
        (config({"input": SHAPES | {"min_shape": [1, 3, -1, 8]}}), "from 1 up"),
        (config(fp16_mod=True), "no use for fp16_mod"),
        (config(max_workspace_size="1G"), "max_workspace_size cannot be"),
        (config(int8_mode=True), "needs calibration samples"),
        ({"backend_config": {"type": "tensorrt"}}, "needs bounds"),
        ({"backend_config": {"type": "onnxruntime"}}, "is for onnxruntime"),
        ({"model": {}}, "this has none"),
    ],
)
def test_a_wrong_config(values, cause, machine, source):
    machine(11)
    with pytest.raises(graphport.RequestError, match=cause):
        onnx2tensorrt(values, source)
    assert not list(source.parent.glob("*.engine*"))


@pytest.mark.parametrize("length", [0, 100])
def test_a_cut_file(length, machine, source):
    machine(11)
    source.write_bytes(source.read_bytes()[:length])
    with pytest.raises(graphport.RequestError, match=r"cut short|is empty"):
        onnx2tensorrt(config(), source)
    assert not list(source.parent.glob("*.engine*"))


def test_a_failed_build_is_a_failure(machine, source, capsys):
    machine(11).faults.failing = "build_serialized_network"
    with pytest.raises(GraphportError, match="went wrong"):
        onnx2tensorrt(config(), source, "--log-level", "WARNING")
    assert "[TensorRT error] an echo" in capsys.readouterr().err
    assert not list(source.parent.glob("*.engine*"))


def test_the_command_line_builds_a_real_engine_without_torch(rtx, source, site, tmp_path):
    (site / "torch.py").write_text("raise ImportError('torch is not installed')")
    write_config(tmp_path / "deploy.py", config(fp16_mode=True, max_workspace_size=0))
    flags = ["--tensorrt-version", "rtx"]
    cli("onnx2tensorrt", "deploy.py", source.name, "new/model.v1", *flags, cwd=tmp_path)
    assert (tmp_path / "new/model.v1.engine").read_bytes().startswith(b"vtrt")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    steps = [
        LOAD,
        {"type": "Resize", "scale": (64, 64), "keep_ratio": True},
        {"type": "Pad", "size": (64, 64), "pad_val": {"img": (114, 114, 114)}},
        {"type": "PackDetInputs"},
    ]
    small = {
        "model.backbone.widen_factor": 0.125,
        "model.neck": {"in_channels": [32, 64, 128], "out_channels": 16},
        "model.bbox_head": {"in_channels": 16, "feat_channels": 16, "num_classes": 3},
    }
    stock = "rtmdet/rtmdet_tiny_8xb32-300e_coco.py"
    return seeded(tmp_path_factory.mktemp("model"), "mmdet", stock, steps, small)


def test_deploy_writes_the_engine_under_mmdeploys_name(machine, model, tmp_path):
    fake = machine(10)
    shapes = {"min_shape": [1, 3, 32, 32], "opt_shape": [1, 3, 64, 96], "max_shape": [2, 3, 96, 96]}
    values = deploy_config(dynamic_axes={"input": INPUT_AXES}) | config({"input": shapes})
    values |= {"use_efficientnms": False, "my_size": 64}
    bundle = deploy(values, model, tmp_path, "--device", "cuda:1")
    assert bundle.verified
    build, work = fake.builds[0], tmp_path / "work"
    assert (work / "end2end.engine").read_bytes() == build.engine
    assert (build.profile["input"][1], build.device) == ((1, 3, 64, 96), 1)
    assert list(declared(work / "end2end.onnx")) == ["input", "dets", "labels"]
    assert build.model.graph.output[1].type.tensor_type.elem_type == onnx.TensorProto.INT32
    assert (work / "output_tensorrt.jpg").is_file()


@pytest.mark.parametrize(("flags", "stretched"), [((), False), (("--stretch",), True)])
def test_the_first_form_of_2021_has_its_own_name(flags, stretched, machine, model, tmp_path):
    fake = machine(10)
    values = {
        "codebase": "mmdet",
        "backend": "tensorrt",
        "pytorch2onnx": {"save_file": "torch2onnx.onnx", "input_shape": [64, 64]},
        "tensorrt_param": {"save_file": "unused.engine"},
    }
    bundle = deploy(values, model, tmp_path, "--no-verify", *flags)
    (engine,) = (tmp_path / "work").glob("*.engine")
    assert (engine.name, engine.read_bytes()) == ("onnx2tensorrt.engine", fake.builds[0].engine)
    assert (bundle.manifest.description["preprocess"]["resize"] == "stretch") == stretched
    assert len(graphport.load(tmp_path / "work/torch2onnx.onnx")(PHOTOS[0]))


def test_later_forms_name_the_engine_by_save_file():
    read = find_record(Backend, "tensorrt").read_config
    values = {"type": "tensorrt", "model_inputs": [{"save_file": "own.engine"}]}
    assert read({"backend_config": values}, None)["engine_name"] == "own.engine"
    with pytest.raises(graphport.RequestError, match="save_file cannot be"):
        read({"tensorrt_params": {"model_params": [{"save_file": "../own.engine"}]}}, None)
