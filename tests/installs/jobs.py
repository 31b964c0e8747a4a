"""The main job of each extra, done by the `convert` of another environment."""

import os

import pytest
import torch
from torchvision.models import resnet18

from openmmlab.tiny import ALL_MODELS
from support import PHOTOS, graphs, pretrained, scrfd, yolo_world, yolos
from support.running import cli, cli_json

THIN_MODELS = {
    "mmdet": "faster-rcnn",
    "openmmlab": "rtmdet",
    "mmpretrain": "resnet",
    "mmseg": "fcn",
    "mmyolo": "yolov5",
}
_MEAN = "g (float[1, 3, 32, 32] x) => (float[{}] y) {{ y = ReduceMean <axes={}, keepdims=0> (x) }}"
#: The task, and a graph for it.
DESCRIBED = {
    "layouts": ("classification", _MEAN.format("1, 3", [2, 3])),
    "image-embedding": ("image-embedding", _MEAN.format("1, 3", [2, 3])),
    "depth-estimation": ("depth-estimation", _MEAN.format("1, 32, 32", [1])),
}
MODULE = """
import graphport, torch
bundle = graphport.convert(torch.nn.Conv2d(3, 4, 3), "out", example_inputs=torch.rand(1, 3, 8, 8))
assert bundle.verified
"""
CONFIG = """
from graphport_mmconfig._reader import parse_config
assert parse_config("a = dict(b=2 * 3)", name="text") == {"a": {"b": 6}}
"""
DESCRIPTION = """
import json, sys
from graphport_vision import Detector
assert Detector.model_validate(json.load(open(sys.argv[1]))["description"]).decoding.classes == 1
"""


def do_main_job(extra, scripts, folder, bundle):
    """Returns what could not be run. ``bundle`` is a detector's."""

    def convert(*words, **how):
        return cli_json(*words, program=scripts / "convert", cwd=folder, **how)

    def verified(source, *flags):
        assert convert(source, "-o", "out", *flags)["verified"]
        assert "error" not in convert("run", "out", PHOTOS[0])[0]

    def python(code, *words):
        cli("-c", code, *words, program=scripts / "python", cwd=folder)

    assert {plugin["status"] for plugin in convert("plugins")} == {"ok"}
    if extra in THIN_MODELS:
        verified(ALL_MODELS[THIN_MODELS[extra]].save(folder), "--size", 96)
    elif extra == "scrfd":
        verified(scrfd.save(folder / "model.pth"), "--size", 96)
    elif extra in ("yolo-world", "all"):
        verified(yolo_world.save(folder / "model.pth"), "--texts", "cat,dog")
    elif extra == "timm":
        verified("timm/resnet18.a1_in1k")
    elif extra == "ultralytics":
        with yolos.library():
            path = yolos.checkpoint("yolo11n", folder)
        verified(path)
    elif extra == "transformers":
        verified(pretrained.save("resnet", folder))
    elif extra == "torchvision":
        torch.save(resnet18(num_classes=3).state_dict(), folder / "weights.pth")
        verified("torchvision/resnet18", "--weights", "weights.pth")
    elif extra in DESCRIBED:
        file = graphs.write(folder / "model.onnx", DESCRIBED[extra][1])
        verified(file, "--task", DESCRIBED[extra][0], "--preprocess", "mean=0", "std=255")
    elif extra == "torch":
        python(MODULE)
    elif extra == "mmconfig":
        python(CONFIG)
    elif extra == "vision":
        python(DESCRIPTION, bundle / "manifest.json")
    elif extra in ("onnx", "onnxruntime", "openvino"):
        verified(bundle, "--backend", "onnxruntime" if extra == "onnx" else extra)
        convert("client", "out", "-o", "app")
        cli("app/self_test.py", program=scripts / "python", cwd=folder)
    elif extra in ("ncnn", "mnn", "litert", "executorch", "native"):
        verified(bundle, "--backend", extra, "--batch", 1)
        assert convert("verify", "out")["verified"]
    elif extra in ("qnn", "rknn"):  # their FP16 needs a model that has something to lose
        if extra == "rknn" and not os.environ.get("GRAPHPORT_RKNN_PYTHON"):
            return "converting, as GRAPHPORT_RKNN_PYTHON names no toolkit"
        file = graphs.write(folder / "model.onnx", DESCRIBED["layouts"][1])
        flags = "--task", "classification", "--preprocess", "mean=0", "std=25"
        made = convert(file, "-o", "out", "--backend", extra, *flags)
        assert "error" not in convert("run", "out", PHOTOS[0])[0]
        assert made["verified"] == (extra == "qnn")  # Rockchip's simulator loads no saved file
        assert extra == "rknn" or convert("verify", "out")["verified"]
    elif extra == "coreml":
        convert(bundle, "-o", "out", "--backend", extra, "--batch", 1)
        assert (folder / "out/coreml/model.mlpackage/Manifest.json").exists()
        return "running, which needs a Mac"
    elif extra == "onnx-to-torch":
        python("import graphport_onnx_to_torch.program")
    elif extra == "client":  # alone it has no backend
        cli("client", "--help", program=scripts / "convert")
        return "its main job, which needs a backend"
    elif extra == "triton":
        convert("triton", bundle, "-o", "models", "--name", "net")
        assert (folder / "models/net/config.pbtxt").exists()
    elif extra in ("batch", "dask"):  # alone they have no loader, so a job can only be refused
        (folder / "jobs.toml").write_text(f"source = '{PHOTOS[0]}'")
        flags = ("--executor", "dask") if extra == "dask" else ()
        assert "No installed loader" in str(convert("jobs.toml", *flags, status=1))
    elif extra == "cache":
        convert("cache")
    elif extra == "diagnostics":
        convert("new-plugin", "backend", "mine")
        assert (folder / "graphport-mine/pyproject.toml").exists()
    elif extra in ("compare", "quantize", "rounding", "run", "tune"):
        commands = {"quantize": "dataset", "rounding": "plugins"}
        cli(commands.get(extra, extra), "--help", program=scripts / "convert")
        return "its main job, which needs a loader and a backend"
    elif extra == "vacc":
        convert(bundle, "-o", "out", "--backend", extra, "--prepare-only", "--batch", 1)
        assert (folder / "out/vacc/vamc.yaml").exists()
        return "compiling, as vamc comes only with the vendor's SDK"
    elif extra.startswith("tensorrt"):
        return _tensorrt(extra, convert, folder, bundle)
    else:
        pytest.fail(f"the extra {extra} has no job here")
    return None


def _tensorrt(extra, convert, folder, bundle):
    words = (bundle, "-o", "out", "--backend", "tensorrt", "--batch", 1)
    if extra == "tensorrt-rtx":
        convert(*words, "--optimization-level", 0)
        assert (folder / "out/tensorrt/model.engine").stat().st_size
        return None
    convert(*words, "--prepare-only", "--tensorrt-version", "10.3")
    assert (folder / "out/tensorrt/model.trtexec.sh").exists()
    return "building an engine, which needs TensorRT and a GPU"
