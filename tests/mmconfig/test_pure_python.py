"""Configs with imports, and with classes as types, read as data."""

import sys

import pytest

from graphport.plugin import RequestError
from graphport_mmconfig import read_config, with_registered_names
from graphport_mmconfig._reader import parse_config

BASE = """
from torch.nn import SyncBatchNorm
from mmcv.transforms import Resize
from mmdet.models import RTMDet, CSPNeXt
from mmpretrain.models import ResNet
model = dict(type=RTMDet, backbone=dict(type=CSPNeXt, depth=1, norm_cfg=dict(type=SyncBatchNorm)))
steps = [dict(type=Resize)]
"""
CHILD = """
from mmengine.config import read_base
with read_base():
    from .base import *
model.update(backbone=dict(type=ResNet))
"""


@pytest.mark.parametrize("executed", [False, True])
def test_classes_become_the_names_that_they_are_registered_under(executed, tmp_path):
    (tmp_path / "base.py").write_text(BASE)
    (tmp_path / "child.py").write_text(CHILD + "def unused(): pass" * executed)
    assert with_registered_names(read_config(tmp_path / "child.py", trust=executed)) == {
        "model": {
            "type": "RTMDet",
            "backbone": {"type": "mmpretrain.ResNet", "depth": 1, "norm_cfg": {"type": "SyncBN"}},
        },
        "steps": [{"type": "Resize"}],
        "default_scope": "mmdet",
    }


@pytest.mark.parametrize(
    "line", ["import numpy as np", "import os, sys, torch", "from pathlib import Path"]
)
def test_an_import_that_nothing_needs_is_harmless(line):
    assert parse_config(f"{line}\nsize = 8", name="text") == {"size": 8}


def test_a_class_of_the_users_own_is_named_and_not_imported(tmp_path, monkeypatch):
    (tmp_path / "own_heads.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    text = "from own_heads import Head\nhead = dict(type=Head)"
    assert parse_config(text, name="text") == {"head": {"type": "own_heads.Head"}}
    assert "own_heads" not in sys.modules


@pytest.mark.parametrize(
    "text",
    [
        "import own_heads\nhead = dict(type='Head')",
        "from own_heads import Head\nhead = dict(type='Head')",
        "from own_settings import *",
        "from own_settings import classes",
        "from own_settings import SIZE\nsize = SIZE",
        "import cv2\nload = dict(color_type=cv2.IMREAD_COLOR)",
        "import numpy as np\nmean = np.zeros(3)",
    ],
)
def test_an_import_that_could_change_the_model_needs_trust(text):
    with pytest.raises(RequestError, match=r"(?s)text, line \d.*--trust-config"):
        parse_config(text, name="text")
