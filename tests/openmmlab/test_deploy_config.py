"""Deploy configs as data: no model is loaded here."""

import json
from collections import Counter

import pytest

from graphport import RequestError, UnavailableError
from graphport_mmconfig._reader import parse_config
from graphport_openmmlab._deploy.config import parse
from graphport_openmmlab._deploy.request import Translation, backend_options
from graphport_openmmlab._deploy.sdk import transforms
from support import PHOTOS, SHARED, needs_shared
from support.deploy import INPUT_AXES, deploy_config, partition, vacc_config

OLD_FORM = """
import tensorrt as trt
backend = 'tensorrt'
codebase = 'mmcls'
pytorch2onnx = dict(
    opset_version=12, input_names=['x'], output_names=['y'], dynamic_axes={'x': {0: 'n'}})
tensorrt_param = dict(log_level=trt.Logger.WARNING, fp16_mode=False)
"""


def translate(values, steps=(), stretch=None, device=None):
    config = parse(values)
    translation = Translation(config, {"test_pipeline": steps}, PHOTOS[0], stretch)
    return translation.options() | backend_options(config, device)


@needs_shared
def test_each_stock_config_is_honoured_or_refused_with_the_reason():
    stock = json.loads((SHARED / "golden/mmdeploy/deploy_configs.json").read_text())
    honoured = Counter()
    for name, values in stock.items():
        backend = values.get("backend_config", {}).get("type")
        if backend not in ("onnxruntime", "tensorrt", "vacc") or "/_base_/" in name:
            continue
        reason = "is not supported" * name.startswith(("mmdet3d", "mmaction"))
        if reason:
            with pytest.raises(RequestError, match=reason):
                translate(values)
            continue
        options = translate(values)
        precision = next((word for word in ("fp16", "int8") if word in name), "fp32")
        assert options.get("precision", "fp32") == precision
        own = values["onnx_config"]["opset_version"]
        assert options["opset"] == (13 if precision == "int8" and backend != "vacc" else own)
        if backend == "onnxruntime":
            assert options["batch"] == ("dynamic" if "dynamic" in name else 1)
            size = name.removesuffix(".py").partition("static-")[2]
            size = size if values["onnx_config"]["input_shape"] else ""  # one belies its name
            assert not size or options["size"] == tuple(map(int, size.split("x")))
        honoured[backend] += 1
    assert honoured == {"onnxruntime": 39, "tensorrt": 104, "vacc": 6}


@pytest.mark.parametrize(
    "change",
    [
        {"onnx_config": {"keep_initializers_as_inputs": True}},
        {"codebase_config": {"with_argmax": False}},
        {"codebase_config": {"post_processing": {"background_label_id": 0}}},
    ],
)
def test_a_key_that_changes_no_result_is_accepted(change):
    plain = deploy_config()
    changed = {key: section | change.get(key, {}) for key, section in plain.items()}
    assert translate(changed) == translate(plain)


def test_the_2021_form_leaves_its_tensorrt_part_to_the_backend():
    config = parse(parse_config(OLD_FORM, name="old.py"))
    assert (config.task, config.backend) == ("classification", "tensorrt")
    assert (config.input, config.outputs, config.axes) == ("x", ("y",), {"x": {0: "n"}, "y": {}})
    assert config.backend_sections == {
        "tensorrt_param": {"log_level": "WARNING", "fp16_mode": False}
    }


def test_other_forms_of_dynamic_axes():
    in_order = parse(deploy_config(dynamic_axes=[INPUT_AXES, {1: "rows"}]))
    assert in_order.axes == {"input": INPUT_AXES, "dets": {1: "rows"}, "labels": {}}
    unlabelled = parse(deploy_config(dynamic_axes={"input": [0]}))
    assert unlabelled.axes["input"] == {0: "input_dynamic_axes_1"}


@pytest.mark.parametrize(
    ("step", "asked", "stretch"),
    [
        ({"type": "Resize", "keep_ratio": True}, None, None),
        ({"type": "Resize", "keep_ratio": True}, False, None),
        ({"type": "Resize", "keep_ratio": True}, True, True),
        ({"type": "LetterResize", "keep_ratio": True}, True, None),
    ],
)
def test_a_fixed_shape_is_stretched_only_if_asked(step, asked, stretch):
    options = translate(deploy_config(input_shape=[96, 64]), [step], asked)
    assert (options["size"], options["stretch"]) == ((64, 96), stretch)


@pytest.mark.parametrize("in_the_data_set", [True, False])
def test_stretching_goes_by_the_pipeline_that_the_loader_reads(in_the_data_set):
    used, other = (
        [{"type": "Resize", "keep_ratio": keeps}]
        for keeps in (in_the_data_set, not in_the_data_set)
    )
    model = {"test_pipeline": other, "val_dataloader": {"dataset": {"dataset": {"pipeline": used}}}}
    translation = Translation(parse(deploy_config(input_shape=[96, 64])), model, PHOTOS[0], True)
    assert bool(translation.options()["stretch"]) == in_the_data_set


def test_the_2021_form_asks_for_a_calibration_file():
    values = parse_config(OLD_FORM, name="old.py")
    config = parse(values | {"create_calib": True, "calib_params": {"calib_file": "c.h5"}})
    assert (config.calibration_file, list(config.backend_sections)) == ("c.h5", ["tensorrt_param"])


def test_the_device_is_the_backends():
    assert "provider" not in translate(deploy_config())
    options = translate(deploy_config(), device="cuda:1")
    assert (options["provider"], options["provider_option"]) == ("cuda", "device_id=1")
    with pytest.raises(RequestError, match="--device cannot be 'npu'"):
        translate(deploy_config(), device="npu")


def cut(task, **changes):
    return deploy_config() | partition(task, **changes)


def calibrated(**values):
    return deploy_config() | {"calib_config": {"create_calib": True, **values}}


def post(**values):
    return deploy_config(settings={"post_processing": values})


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model": {}}, "no dict codebase_config"),
        (deploy_config(backend=None), "names no backend"),
        (deploy_config(opset=13), "onnx_config.opset is not supported"),
        (deploy_config(opset_version=9), "opset_version cannot be 9"),
        (deploy_config(export_params=False), "export_params cannot be False"),
        (deploy_config(input_shape=[640]), "input_shape"),
        (deploy_config(save_file="../up.onnx"), "save_file"),
        (deploy_config(save_file="/up.onnx"), "save_file"),
        (deploy_config(save_file="C:up.onnx"), "save_file"),
        (deploy_config(save_file="a\\..\\..\\up.onnx"), "save_file"),
        (deploy_config(output_names=["dets"]), "output_names"),
        (deploy_config(output_names=["input", "labels"]), "output_names"),
        (deploy_config(output_names=["a", "b", "c", "d"]), "output_names"),
        (deploy_config(dynamic_axes={"image": {0: "n"}}), "names 'image'"),
        (deploy_config(dynamic_axes={"input": {1: "c"}}), "cannot give input"),
        (deploy_config(dynamic_axes={"input": {2: "s", 3: "s"}}), "label of its own"),
        (deploy_config(dynamic_axes={"input": {3: "w"}}), "only one of"),
        (deploy_config(settings={"model_type": "sdk"}), "model_type cannot be 'sdk'"),
        (deploy_config(settings={"module": ["mine"]}), "module cannot be 'mine'"),
        (deploy_config(settings={"type": "mmaction"}), "codebase 'mmaction'"),
        (deploy_config(settings={"task": "PoseDetection"}), "task 'PoseDetection'"),
        (post(pre_top_k=-2), "post_processing.pre_top_k"),
        (deploy_config() | {"partition_config": {"apply_marks": True}}, "partition_config"),
        (cut("detection", end=["neck:output"]), "partition_config"),
        (cut("detection", save_file="../up.onnx"), "save_file"),
        (cut("detection", output_names=["a", "a"]), "output_names"),
        (cut("detection", dynamic_axes={}), "partition_cfg.0.dynamic_axes is not supported"),
        (calibrated(calib_file="../up.h5"), "calib_config.calib_file"),
        (calibrated(images=3), "calib_config.images is not supported"),
        (vacc_config("mmdet", 64), "takes no NMS"),
        (vacc_config("mmseg", 64, dtype="int4"), "qconfig.dtype cannot be 'int4'"),
        (vacc_config("mmseg", 64, calib=1), "no use for .*qconfig.calib "),
        (deploy_config("mmseg", backend="vacc"), "model_inputs is missing"),
        (deploy_config() | {"backend_config": {"type": "onnxruntime", "x": 1}}, "backend_config.x"),
        (
            deploy_config() | {"backend_config": {"type": "onnxruntime", "precision": "int4"}},
            "int4",
        ),
        (deploy_config(backend="card"), "does not read deploy configs"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(lab, values, message):
    with pytest.raises(RequestError, match=message):
        translate(values)


@pytest.mark.parametrize(
    ("backend", "kind", "error", "message"),
    [
        ("mnn", "mnn_end2end", RequestError, "mnn backend does not read deploy configs"),
        ("snpe", "snpe", UnavailableError, "No backend named 'snpe'"),
    ],
)
def test_a_backend_that_cannot_be_used_is_named_first(backend, kind, error, message):
    with pytest.raises(error, match=message):
        translate(deploy_config(backend=backend, settings={"model_type": kind}))


def test_helper_variables_are_accepted_and_a_misspelt_section_is_not():
    assert translate(deploy_config() | {"size": 640, "names": ["a"]}) == translate(deploy_config())
    with pytest.raises(RequestError, match="partition_confg"):
        translate(deploy_config() | {"partition_confg": {"apply_marks": True}})


def sdk_steps(**rule):
    usual = {"size": (64, 96), "color_order": "RGB", "mean": (1, 2, 3), "std": (4, 4, 4)}
    return json.loads(json.dumps(transforms({"preprocess": usual | rule})[1:-2]))


def test_the_sdk_gets_the_steps_of_each_rule():
    resize, normalise = sdk_steps(resize="stretch")
    assert (resize["size"], resize["keep_ratio"]) == ([96, 64], False)
    assert normalise == {"type": "Normalize", "mean": [1, 2, 3], "std": [4, 4, 4], "to_rgb": True}

    letterbox, _ = sdk_steps(resize="fit", placement="center", pad_value=(114,) * 3)
    assert letterbox == {
        "type": "LetterResize",
        "scale": [64, 96],
        "pad_val": 114,
        "allow_scale_up": True,
    }

    resize, crop, _ = sdk_steps(resize="cover", size=(224, 224), crop_fraction=0.875)
    assert (resize["size"], crop["crop_size"]) == ([256, -1], [224, 224])

    varying = {"limits": (1333, 800), "multiple": 32}
    resize, _, pad = sdk_steps(resize="fit-half-up", varying=varying, pad_value=(1, 2, 3))
    assert (resize["size"], resize["keep_ratio"]) == ([1333, 800], True)
    assert pad == {"type": "Pad", "size_divisor": 32, "pad_val": 0}


@pytest.mark.parametrize(
    "rule", [{"resize": "crop-first"}, {"resize": "fit", "pad_value": (0, 9, 0)}]
)
def test_steps_that_the_sdk_lacks_are_refused(rule):
    with pytest.raises(RequestError, match="Leave --dump-info out"):
        sdk_steps(**rule)
