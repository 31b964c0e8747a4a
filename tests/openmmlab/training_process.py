"""A program that converts checkpoints between its own uses of OpenMMLab's libraries.

It needs a process of its own, since other tests import those libraries for good.
"""

import sys
from pathlib import Path

import pytest
import torch
import torchvision  # noqa: F401

import graphport
from support.process_state import changes, snapshot

CUSTOM = """
from mmengine.registry import MODELS

@MODELS.register_module()
class CustomLayer:
    pass
"""


def convert(checkpoint, **options):
    before = snapshot()
    try:
        assert graphport.convert(checkpoint, "out", **options).verified
    finally:
        assert not (changed := changes(before)), changed


def fail_after_custom_imports(checkpoint):
    settings = ["custom_imports.imports=custom_layers", "model.type=NoSuchModel"]
    with pytest.raises(graphport.RequestError, match="NoSuchModel"):
        convert(checkpoint, cfg_options=settings, trust_config=True)
    assert "custom_layers" not in sys.modules


def main(checkpoint, *size):
    options = {"size": size[0]} if size else {}
    Path("custom_layers.py").write_text(CUSTOM)
    torch.set_num_threads(2)
    convert(checkpoint, **options)
    fail_after_custom_imports(checkpoint)

    import mmcv.cnn  # noqa: F401
    import mmengine

    mmengine.DefaultScope.get_instance("training", scope_name="my_project")
    mmengine.MMLogger.get_instance("training", log_file="training.log")
    convert(checkpoint, **options)
    fail_after_custom_imports(checkpoint)
    assert Path("training.log").read_text() == ""


if __name__ == "__main__":
    main(*sys.argv[1:])
