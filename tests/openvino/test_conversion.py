"""Each form of the graph, verified against its source on OpenVINO."""

import os

import numpy as np
import pytest

import graphport
from support import PHOTOS, recipe, yolo_world
from support.running import cli_json


def passed_on_openvino(bundle):
    checks = bundle.manifest.checks
    assert {check.status for check in checks} == {"passed"}
    return {check.name for check in checks if check.backend == "openvino"}


@pytest.mark.parametrize(
    "options",
    [
        {"outputs": "raw", "size": 64, "batch": 1},
        {"outputs": "decoded", "size": 64, "batch": 1},
        {"nms": "plain", "size": 96, "batch": 2},
        {"nms": "standard", "embed_preprocess": True, "openvino_shapes": 0},
    ],
    ids=["raw", "decoded", "plain-nms", "free-axes"],
)
def test_a_detector(options, detector, out):
    bundle = graphport.convert(detector.path, out, backend="openvino", **options)
    assert {"network", "results", "shapes"} <= passed_on_openvino(bundle)
    assert sorted(os.listdir(out / "openvino")) == ["model.bin", "model.xml"]
    assert "openvino" in bundle.manifest.tools


@pytest.mark.long
def test_prompts_at_run_time_with_no_torch(tmp_path, out):
    world = yolo_world.save(tmp_path / "world.pth")
    options = {"runtime_texts": True, "texts": "one,two,three", "size": 64}
    bundle = graphport.convert(world, out, backend=["openvino", "onnxruntime"], **options)
    assert "results" in passed_on_openvino(bundle)
    expected = graphport.load(out, "onnxruntime")(PHOTOS[0], texts=["cat", "dog"])
    (tmp_path / "torch.py").write_text("raise ImportError('no torch here')")
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    (found,) = cli_json("run", out, PHOTOS[0], "--texts", "cat,dog", env=environment)
    assert [row["name"] for row in found["detections"]] == expected.names != []
    boxes = np.array([row["box"] for row in found["detections"]])
    assert recipe.error(boxes, expected.boxes) < 1e-4
