"""What the command line imports for a conversion, and what it puts off."""

import os

import pytest

from openmmlab.tiny import ALL_MODELS
from support.running import cli, cli_json

HEAVY = {"matplotlib", "scipy", "sympy", "torch._dynamo", "torch.distributed.fsdp", "triton"}
HEAVY |= {"transformers.utils"}  # the log also has imports that were refused
#: A user's module that reaches for what was put off.
CUSTOM = """
import numpy as np
import torch
import torchvision
from mmdet.models.task_modules.assigners import hungarian_assigner
from mmdet.structures.mask import PolygonMasks
from mmengine.model import MMFullyShardedDataParallel
from mmpretrain.utils import dependency
dependency.WITH_MULTIMODAL = False  # those models do not import with transformers 5
from mmpretrain.models import ResNet

class Wrapper(MMFullyShardedDataParallel):
    pass

assert issubclass(Wrapper, torch.distributed.fsdp.FullyShardedDataParallel)
assert list(hungarian_assigner.linear_sum_assignment([[9, 1], [1, 9]])[1]) == [1, 0]
assert "resnet18" in torchvision.models.list_models()
square = PolygonMasks([[np.array([0.0, 0, 4, 0, 4, 4, 0, 4])]], 8, 8)
assert list(square.crop(np.array([0, 0, 2, 2])).areas) == [4]
"""


def command(name, folder):
    model = ALL_MODELS[name]
    size = ["--size", model.options["size"]] if model.options and name != "resnet" else []
    return [model.save(folder), "-o", folder / "out", *size]


@pytest.mark.parametrize(
    "name",
    [
        "retinanet",
        *(
            pytest.param(each, marks=pytest.mark.long)
            for each in ("yolov5", "resnet", "fcn", "rtmpose", "edsr")
        ),
    ],
)
def test_libraries_for_training_and_drawing_are_not_imported(name, tmp_path):
    env = {**os.environ, "PYTHONPROFILEIMPORTTIME": "1"}
    log = cli(*command(name, tmp_path), env=env).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "mmengine.model" in imported
    assert not imported & HEAVY


@pytest.mark.long
def test_what_was_put_off_works_for_a_users_own_code(tmp_path):
    (tmp_path / "custom.py").write_text(CUSTOM)
    flags = ["--trust-config", "--cfg-options", "custom_imports.imports=custom"]
    assert cli_json(*command("retinanet", tmp_path), *flags, cwd=tmp_path, fresh=True)["verified"]


@pytest.mark.long
def test_the_dynamo_exporter_gets_what_was_put_off(tmp_path):
    assert cli_json(*command("retinanet", tmp_path), "--exporter", "dynamo", fresh=True)["verified"]
