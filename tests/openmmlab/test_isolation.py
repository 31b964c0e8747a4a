"""A conversion leaves the caller's process as it found it."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import graphport
from openmmlab.tiny import ALL_MODELS
from support.openmmlab import seeded_checkpoint
from support.process_state import changes, snapshot

OTHER_CODEBASES = ["yolov5", "resnet", "fcn", "rtmpose", "dbnet", "edsr", "oriented-rcnn"]


@pytest.mark.parametrize(
    "name", ["retinanet", *(pytest.param(each, marks=pytest.mark.long) for each in OTHER_CODEBASES)]
)
def test_what_a_conversion_imports_is_gone_afterwards(name, site, tmp_path):
    model = ALL_MODELS[name]
    size = [model.options["size"]] if model.options and name != "resnet" else []
    program = Path(__file__).with_name("training_process.py")
    command = [sys.executable, program, model.save(tmp_path), *size]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr


def test_the_callers_own_mmdet_and_defaults_stay_as_they_are(tmp_path, out):
    """SSD's head needs a repair in order to predict, which must not reach its class."""
    config = "ssd/ssdlite_mobilenetv2-scratch_8xb24-600e_coco.py"
    small = {"model.backbone.widen_factor": 0.25, "model.neck.in_channels": (24, 1280)}
    small |= {"model.neck.out_channels": (24, 1280, 16, 16, 16, 16)}
    small |= {"model.bbox_head.in_channels": (24, 1280, 16, 16, 16, 16)}
    small |= {"model.bbox_head.num_classes": 3, "model.test_cfg.nms_pre": 20}
    checkpoint = seeded_checkpoint(tmp_path / "ssd.pth", "mmdet", config, small)
    torch.set_default_dtype(torch.float64)
    try:
        before = snapshot()
        assert graphport.convert(checkpoint, out).verified
        assert changes(before) == []
    finally:
        torch.set_default_dtype(torch.float32)
