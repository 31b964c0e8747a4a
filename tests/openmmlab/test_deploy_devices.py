"""Deploy configs for ncnn, RKNN and Core ML, with the settings that mmdeploy's stock ones have."""

import json
import shlex

import ncnn
import numpy as np
import pytest

from graphport import RequestError
from support import recipe, reduced
from support.deploy import deploy, deploy_config
from support.devices import needs
from support.running import cli_json, run_onnx

SHAPES = {"min_shape": [1, 3, 64, 64], "max_shape": [8, 3, 64, 64], "default_shape": [1, 3, 64, 64]}
CORE_ML = {
    "ir_config": {"type": "torchscript", "save_file": "end2end.pt", "input_shape": None},
    "codebase_config": {"type": "mmpretrain", "task": "Classification"},
    "backend_config": {
        "type": "coreml",
        "convert_to": "mlprogram",
        "model_inputs": [{"input_shapes": {"input": SHAPES}}],
    },
}


def for_ncnn(codebase, precision="FP32", **rest):
    backend = {"type": "ncnn", "precision": precision, "use_vulkan": False}
    return deploy_config(codebase, **rest) | {"backend_config": backend}


def for_rknn(codebase, int8, chip="rk3588", **rest):
    backend = {
        "type": "rknn",
        "common_config": {"target_platform": chip, "optimization_level": 1},
        "quantization_config": {"do_quantization": int8, "dataset": None, "rknn_batch_size": -1},
        "input_size_list": [[3, 64, 64]],
    }
    return deploy_config(codebase, input_shape=[64, 64], **rest) | {"backend_config": backend}


def test_ncnn_has_mmdeploys_files_and_blob_names(classifier, tmp_path):
    bundle = deploy(for_ncnn("mmpretrain"), classifier, tmp_path, "--dump-info")
    assert bundle.verified
    (model,) = json.loads(bundle.file("deploy.json").read_text())["models"]
    assert (model["net"], model["weights"]) == ("end2end.param", "end2end.bin")
    net, image = ncnn.Net(), np.random.default_rng(0).standard_normal((1, 3, 64, 64), np.float32)
    net.load_param(str(bundle.file(model["net"])))
    net.load_model(str(bundle.file(model["weights"])))
    with net.create_extractor() as extractor:
        extractor.input("input", ncnn.Mat(image[0]).clone())
        found = np.array(extractor.extract("output")[1])
    assert recipe.error(found[None], run_onnx(bundle.model, image)["output"]) < 1e-4


def test_quant_writes_an_int8_model_under_mmdeploys_name(classifier, tmp_path):
    flags = ("--quant", "--quant-image-dir", reduced.crops(tmp_path / "photos"), "--max-drop", 50)
    bundle = deploy(for_ncnn("mmpretrain", "INT8"), classifier, tmp_path, *flags)
    assert bundle.verified
    assert " 8=1" in bundle.file("end2end_int8.param").read_text()


def test_a_segmenter_for_ncnn_needs_its_argmax_off(segmenter, tmp_path):
    with pytest.raises(RequestError, match="no ArgMax"):
        deploy(for_ncnn("mmseg", input_shape=[64, 64]), segmenter, tmp_path)
    values = for_ncnn("mmseg", input_shape=[64, 64], settings={"with_argmax": False})
    assert deploy(values, segmenter, tmp_path).verified


@pytest.mark.parametrize(
    "values",
    [
        for_ncnn(
            "mmdet", settings={"model_type": "ncnn_end2end"}, output_names=["detection_output"]
        ),
        for_rknn("mmdet", True, settings={"model_type": "rknn"}),
        CORE_ML | {"codebase_config": {"type": "mmdet"}},
    ],
    ids=["ncnn", "rknn", "coreml"],
)
def test_a_detector_is_refused_with_the_command_that_works(values, detector, tmp_path):
    with pytest.raises(RequestError, match="cannot give mmdeploy's detections") as refusal:
        deploy(values, detector, tmp_path)
    words = shlex.split(refusal.value.fix.rpartition(": convert ")[2])
    assert words[-2:] == ["--backend", values["backend_config"]["type"]]
    if words[-1] == "ncnn":
        assert cli_json(*words, cwd=tmp_path)["verified"]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (for_ncnn("mmpretrain", dynamic_axes={"input": {0: "batch"}}), "fixed shapes only"),
        (for_ncnn("mmpretrain", "INT4"), "precision cannot be 'INT4'"),
        (for_rknn("mmpretrain", False, "rv1126"), "'rv1126', which rknn-toolkit2 does not know"),
        (CORE_ML | {"backend_config": {"type": "coreml", "convert_to": "x"}}, "convert_to cannot"),
    ],
)
def test_what_cannot_be_honoured_is_named(values, message, classifier, tmp_path):
    with pytest.raises(RequestError, match=message):
        deploy(values, classifier, tmp_path)


@needs("rknn")
@pytest.mark.parametrize("int8", [pytest.param(False, marks=pytest.mark.long), True])
def test_rknn_takes_pixels_in_int8_as_in_mmdeploy(int8, classifier, tmp_path):
    flags = ("--images", reduced.crops(tmp_path / "photos"), "--max-drop", 50)
    bundle = deploy(for_rknn("mmpretrain", int8), classifier, tmp_path, *flags)
    assert bundle.file("end2end.rknn").read_bytes().startswith(b"RKNN")
    assert bundle.manifest.precision == ("int8" if int8 else "fp16")
    assert ("mean_values" in bundle.manifest.backends[0].built["settings"]) == int8
    assert bundle.file("output_rknn.jpg").exists()


@needs("coreml")
def test_core_ml_has_the_configs_range_of_batches(classifier, tmp_path):
    bundle = deploy(CORE_ML, classifier, tmp_path, "--dump-info")
    assert str(bundle.manifest.batch) == "1..8"
    (model,) = json.loads(bundle.file("deploy.json").read_text())["models"]
    assert model["net"] == "end2end.mlpackage"
    assert bundle.file("end2end.mlpackage/Manifest.json").is_file()
    assert deploy(CORE_ML, classifier, tmp_path).path == bundle.path  # which replaces a folder
