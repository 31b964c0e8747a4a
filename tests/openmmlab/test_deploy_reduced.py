"""FP16, INT8 and VACC configs, and the validation sets that they calibrate with."""

import json
import os
import shutil
import sys
from importlib.util import find_spec
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch

import graphport
from graphport import RequestError, UnavailableError
from graphport.plugin import Command, find_record
from graphport_openmmlab._datasets import validation_sets
from graphport_vision._files import validation_images
from support import reduced, vamc
from support.deploy import (
    INPUT_AXES,
    LOAD,
    deploy,
    deploy_config,
    partition,
    seeded,
    vacc_config,
    write_config,
)
from support.running import declared, operators, run_onnx, statuses
from support.samples import read_h5, write_images

needs_scripts = pytest.mark.skipif(sys.platform == "win32", reason="vamc's stand-in is a script")
#: 123.7, 116.25 and 103.5, as the bits of float16.
MEANS = {"meanr": 22459, "meang": 22340, "meanb": 22136}


@pytest.fixture
def images(tmp_path, monkeypatch):
    """Those of the stock configs' validation sets, below the current folder."""
    monkeypatch.chdir(tmp_path)
    paths = write_images(tmp_path / "data/coco/val2017", 12)[::-1]
    coco = tmp_path / "data/coco/annotations/instances_val2017.json"
    coco.parent.mkdir()
    coco.write_text(json.dumps({"images": [{"file_name": path.name} for path in paths]}))
    write_images(tmp_path / "data/imagenet/val/n01", 9)
    return paths


def quant_dataset(model, *flags):
    lines = []
    shell = SimpleNamespace(program="convert", as_json=False, print=lines.append)
    arguments = ["--model-cfg", model[0], "--checkpoint-path", model[1], *flags]
    find_record(Command, "onnx2vacc-quant-dataset").run([*map(str, arguments)], shell)
    return lines


def test_the_quant_dataset_is_the_whole_validation_set_in_order(detector, images, tmp_path):
    config = write_config(tmp_path / "deploy.py", vacc_config("mmdet", 64) | partition("detection"))
    flags = ["--deploy-cfg", config, "--shape-dict", "{'input': [1, 3, 64, 96]}", "--stretch"]
    (line,) = quant_dataset(detector, *flags, "--work-dir", "out", "--log-level", "INFO")
    assert ("12 samples" in line, os.listdir("out")) == (True, ["calib_data.h5"])
    stretched = np.stack([cv2.resize(cv2.imread(str(path)), (96, 64)) for path in images])
    expected = (stretched - (103.53, 116.28, 123.675)) / (57.375, 57.12, 58.395)
    samples = np.concatenate(read_h5("out/calib_data.h5", "calib_data/input"))
    np.testing.assert_allclose(samples, expected.transpose(0, 3, 1, 2), atol=1e-5)

    quant_dataset(detector, "--shape-dict", "dict(input=(1, 3, 64, 64))")
    padding = read_h5("calib_data.h5", "calib_data/input")[0][0, 0, -1]
    np.testing.assert_allclose(padding, (114 - 103.53) / 57.375, atol=1e-5)


@pytest.mark.parametrize(
    "text",
    [
        "open('evaluated', 'w')",
        "{'input': [1, 3, 64, open('evaluated', 'w').fileno()]}",
        "{'input': [1, 3, 8 * 8, 64]}",
        "{'input': [3, 64, 64]}",
        "{'input': [1, 3, -1, -1]}",
        "{'a': [1, 3, 64, 64], 'b': [1]}",
        "{'input': ",
    ],
)
def test_shapes_are_parsed_and_never_evaluated(tmp_path, monkeypatch, text):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RequestError, match="--shape-dict cannot be"):
        quant_dataset(("model.py", "model.pth"), "--shape-dict", text)
    assert not os.listdir()


def test_a_validation_set_that_is_not_here(detector, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RequestError, match=r"not found \(data.coco.annotations"):
        quant_dataset(detector, "--shape-dict", '{"input": [1, 3, 64, 64]}', "--work-dir", "out")
    assert not os.listdir()


def test_validation_sets_of_each_codebase(tmp_path):
    paths = write_images(tmp_path / "JPEGImages", 4)
    (tmp_path / "stems.txt").write_text("002\n\n000\n")
    (tmp_path / "classes.txt").write_text("003.png 7\n001.png 0\n")
    segmented = {"img_path": "JPEGImages", "seg_map_path": "masks"}
    parts = [
        {"data_prefix": segmented, "ann_file": "stems.txt", "img_suffix": ".png"},
        {"data_prefix": "JPEGImages", "ann_file": "classes.txt"},
        {"type": "CustomDataset", "indices": -1},
        {"type": "CIFAR10"},
    ]
    joined = {"datasets": [part | {"data_root": str(tmp_path)} for part in parts]}
    found = validation_images(validation_sets({"val_dataloader": {"dataset": joined}}))
    assert found == [paths[index] for index in (2, 0, 3, 1, 3)]


@needs_scripts
def test_a_vacc_classifier_in_int8(classifier, images, tmp_path, monkeypatch):
    vdsp = MEANS | dict.fromkeys(("stdr", "stdg", "stdb"), 23544)
    qconfig = {"dtype": "int8", "calib_num": 5, "skip_conv_layers": [0], "data_transmode": 3}
    values = vacc_config("mmpretrain", 64, {"vdsp_params_info": vdsp}, **qconfig)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UnavailableError, match="--prepare-only"):
        deploy(values, classifier, tmp_path)
    vamc.put_on_path(tmp_path, monkeypatch)
    bundle = deploy(values, classifier, tmp_path, "--dump-info")

    built = tmp_path / "work/end2end-int8"
    assert set(os.listdir(built)) == {
        *("end2end.so", "end2end.json", "end2end.params"),
        *("vamc.yaml", "vamc.log", "vdsp_param_info.json"),
    }
    assert declared(bundle.model) == {"input": [1, 3, 64, 64], "output": [1, 7]}
    assert "Softmax" in operators(bundle.model)
    seen = json.loads((built / "end2end.json").read_text())
    assert seen["samples"] == len(read_h5(bundle.file("calib_data.h5"), "calib_data/input")) == 5
    assert seen["config"]["backend"]["compile"]["data_transport_mode"] == 3
    assert seen["config"]["backend"]["quantize"] == {
        "calibrate_mode": "percentile",
        "quantize_per_channel": False,
        "skip_conv_layers": [0],
    }
    written = json.loads((built / "vdsp_param_info.json").read_text())
    values = np.uint16([written[key] for key in vdsp]).view(np.float16)
    assert values.tolist() == pytest.approx([123.7, 116.3, 103.5, 58.4, 57.1, 57.4], abs=0.1)
    assert any("vdsp_params_info has another std" in text for text in bundle.manifest.notes)


def test_a_vacc_segmenter_is_cut_before_its_argmax(segmenter, images, tmp_path):
    values = vacc_config("mmseg", 64, dtype="int8") | partition("segmentation")
    for count in (3, 2):
        loader = {"dataset": {"data_prefix": "data/coco/val2017", "indices": count}}
        other = write_config(tmp_path / "other.py", {"val_dataloader": loader})
        bundle = deploy(values, segmenter, tmp_path, "--prepare-only", "--calib-dataset-cfg", other)
        assert len(os.listdir(tmp_path / "work/model-vamc/calibration")) == count
    assert bundle.model.name == "model.onnx"
    assert declared(bundle.model) == {"input": [1, 3, 64, 64], "feat": [1, 5, 64, 64]}
    with pytest.raises(RequestError, match="has no val_dataloader"):
        deploy(values, segmenter, tmp_path, "--calib-dataset-cfg", tmp_path / "deploy.py")


def test_yolov3_is_cut_at_its_prediction_maps(detector, tmp_path):
    steps = [LOAD, {"type": "Resize", "scale": (64, 64)}, {"type": "PackDetInputs"}]
    small = {"model.backbone.widen_factor": 0.25, "model.neck.in_channels": [80, 24, 8]}
    small |= {"model.neck.out_channels": [8] * 3, "model.bbox_head.num_classes": 2}
    small |= {"model.bbox_head.in_channels": [8] * 3, "model.bbox_head.out_channels": [8] * 3}
    model = seeded(
        tmp_path, "mmdet", "yolo/yolov3_mobilenetv2_8xb24-320-300e_coco.py", steps, small
    )
    values = vacc_config("mmdet", 64) | partition("detection")
    bundle = deploy(values, model, tmp_path, "--prepare-only", "--dump-info")
    assert statuses(bundle)["network"] == statuses(bundle)["selection"] == "passed"
    assert not operators(bundle.model) & {"Slice", "Reshape"}

    from mmengine import MODELS, Config, DefaultScope

    with DefaultScope.overwrite_default_scope("mmdet"):
        network = MODELS.build(Config.fromfile(model[0]).model)
    network.load_state_dict(torch.load(model[1])["state_dict"])
    network.eval()
    tensor = torch.randn(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    ours = run_onnx(bundle.model, tensor.numpy())
    assert list(ours) == ["pred_maps.0", "pred_maps.1", "pred_maps.2"]
    for actual, wanted in zip(ours.values(), network(tensor, mode="tensor")[0], strict=True):
        np.testing.assert_allclose(actual, wanted.detach(), atol=1e-3 * wanted.abs().max().item())

    with pytest.raises(RequestError, match="only YOLOv3 has"):
        deploy(values, detector, tmp_path, "--prepare-only")


def test_an_int8_config_calibrates_on_the_validation_set(classifier, images, tmp_path):
    values = deploy_config("mmpretrain")
    values["backend_config"]["precision"] = "int8"
    values["calib_config"] = {"create_calib": True, "calib_file": "samples.h5"}
    with pytest.raises(graphport.VerificationError, match="6 different images are left"):
        deploy(values, classifier, tmp_path, "--max-drop", 50)
    shutil.rmtree(tmp_path / "data/imagenet/val/n01")
    reduced.crops(tmp_path / "data/imagenet/val/n01")
    bundle = deploy(values, classifier, tmp_path, "--max-drop", 50)
    assert (bundle.manifest.precision, bundle.manifest.opset) == ("int8", 13)
    assert bundle.manifest.options["max_drop"].value == 50
    assert "QuantizeLinear" in operators(bundle.model)
    assert len(read_h5(bundle.file("samples.h5"), "calib_data/end2end/input")) == 15
    assert len(graphport.load(bundle)(images[0]).scores) == 7


def test_an_fp16_config_needs_no_data_set(classifier, tmp_path):
    values = deploy_config("mmpretrain")
    values["backend_config"] |= {"precision": "fp16", "common_config": {"keep_io_types": False}}
    bundle = deploy(values, classifier, tmp_path)
    assert (bundle.manifest.precision, bundle.manifest.opset) == ("fp16", 11)
    scores = run_onnx(bundle.model, np.zeros((1, 3, 64, 64), np.float32))["output"]
    assert (scores.dtype, "Cast" in operators(bundle.model)) == (np.float32, True)


@pytest.mark.skipif(not find_spec("tensorrt_rtx"), reason="TensorRT-RTX is not installed")
def test_a_tensorrt_int8_config_gives_an_engine_and_its_samples(detector, images, tmp_path):
    rows = {0: "batch", 1: "num_dets"}
    values = deploy_config(dynamic_axes={"input": INPUT_AXES, "dets": rows, "labels": rows})
    shapes = {"min_shape": [1, 3, 64, 64], "opt_shape": [1, 3, 128, 128]}
    values["backend_config"] = {
        "type": "tensorrt",
        "common_config": {"fp16_mode": True, "int8_mode": True, "max_workspace_size": 1 << 30},
        "model_inputs": [{"input_shapes": {"input": shapes | {"max_shape": [2, 3, 128, 128]}}}],
    }
    values["calib_config"] = {"create_calib": True, "calib_file": "calib_data.h5"}
    bundle = deploy(values, detector, tmp_path, "--device", "cuda:0", "--no-verify", "--dump-info")
    assert bundle.file("end2end.engine").stat().st_size > 10_000
    assert declared(bundle.model)["dets"] == ["batch", "num_dets", 5]
    assert len(read_h5(bundle.file("calib_data.h5"), "calib_data/end2end/input")) == 12
    (model,) = json.loads(bundle.file("deploy.json").read_text())["models"]
    assert (model["net"], model["backend"], model["precision"]) == (
        "end2end.engine",
        "tensorrt",
        "INT8",
    )


def test_quant_is_refused_since_it_would_quantize_nothing(classifier, tmp_path):
    with pytest.raises(RequestError, match="--quant cannot be honoured"):
        deploy(deploy_config("mmpretrain"), classifier, tmp_path, "--quant")
    assert not (tmp_path / "work").exists()


def test_a_budget_that_vacc_cannot_measure_is_refused(classifier, images, tmp_path):
    values = vacc_config("mmpretrain", 64, {}, dtype="int8")
    with pytest.raises(RequestError, match="max-drop"):
        deploy(values, classifier, tmp_path, "--prepare-only", "--max-drop", 1)
