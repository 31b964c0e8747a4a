"""mmdeploy's tensors for the tasks beyond boxes, classes and pixels."""

import pytest

from graphport_torch import read_checkpoint
from openmmlab.tiny import MODELS
from support.deploy import deploy
from support.running import declared

pytestmark = pytest.mark.filterwarnings("ignore")

PANOPTIC = {"task": "ObjectDetection", "model_type": "panoptic_end2end"}
DETS = {"dets": [1, 20, 5], "labels": [1, 20]}
#: For each model: codebase_config, input_shape, and the shape of each output.
CASES = {
    "faster-rcnn": ({}, (96, 64), DETS),
    "mask-rcnn": ({}, (96, 64), DETS | {"masks": [1, 20, 28, 28]}),
    "rtmdet-ins": ({}, (96, 96), DETS | {"masks": [1, 20, 96, 96]}),
    "solov2": ({}, (96, 64), DETS | {"masks": [1, 20, 64, 96]}),
    "detr": ({}, (128, 96), DETS),
    "rotated-retinanet": ({}, (96, 64), {"dets": [1, 50, 6], "labels": [1, 50]}),
    "rtmpose": ({}, (192, 256), {"simcc_x": [1, 17, 384], "simcc_y": [1, 17, 512]}),
    "heatmap": ({}, (192, 256), {"output": [1, 17, 64, 48]}),
    "yolox-pose": ({}, (96, 64), {"dets": [1, 100, 5], "keypoints": [1, 100, 17, 3]}),
    "panoptic-fpn": (
        PANOPTIC,
        (96, 64),
        DETS | {"masks": [1, 20, 28, 28], "semseg": [1, 5, 64, 96]},
    ),
    "mask2former": (PANOPTIC, (96, 64), {"cls_logits": [1, 10, 8], "mask_logits": [1, 10, 64, 96]}),
    "dbnet": ({"task": "TextDetection"}, (128, 96), {"output": [1, 96, 128]}),
    "crnn": ({"task": "TextRecognition"}, (64, 32), {"output": [1, 17, 37]}),
    "edsr": ({}, (32, 32), {"output": [1, 3, 64, 64]}),
}
USUAL = ("mask-rcnn", "rtmpose", "dbnet")


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in USUAL else pytest.mark.long) for n in CASES]
)
def test_the_file_is_verified_through_mmdeploys_tensors(name, tiny_checkpoint, tmp_path):
    settings, shape, outputs = CASES[name]
    opset = 16 if name == "mask2former" else 11
    values = {
        "onnx_config": {
            "input_shape": shape,
            "output_names": list(outputs),
            "opset_version": opset,
        },
        "codebase_config": {"type": MODELS[name].codebase, **settings},
        "backend_config": {"type": "onnxruntime"},
    }
    weights, config = tiny_checkpoint(name), tmp_path / "model.py"
    config.write_text(read_checkpoint(weights).config_text, encoding="utf-8")
    bundle = deploy(values, (config, weights), tmp_path)
    assert bundle.verified
    channels = 1 if name == "crnn" else 3
    assert declared(bundle.model) == {"input": [1, channels, *shape[::-1]], **outputs}
    assert (tmp_path / "work/output_pytorch.jpg").is_file() == (name != "edsr")  # too large for it
