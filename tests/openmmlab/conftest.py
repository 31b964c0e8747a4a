"""Small models. Those for mmdeploy's commands come as a config and a checkpoint."""

from functools import cache

import pytest

import graphport
from openmmlab.tiny import MODELS
from support.deploy import LOAD, seeded


@pytest.fixture(scope="session")
def detector(tmp_path_factory):
    steps = [
        LOAD,
        {"type": "Resize", "scale": (128, 128), "keep_ratio": True},
        {"type": "Pad", "size": (128, 128), "pad_val": {"img": (114, 114, 114)}},
        {"type": "PackDetInputs"},
    ]
    small = {
        "model.backbone.widen_factor": 0.125,
        "model.neck.in_channels": [32, 64, 128],
        "model.neck.out_channels": 16,
        "model.bbox_head.in_channels": 16,
        "model.bbox_head.feat_channels": 16,
        "model.bbox_head.num_classes": 3,
        "model.test_cfg.max_per_img": 20,
    }
    config = "rtmdet/rtmdet_tiny_8xb32-300e_coco.py"
    return seeded(tmp_path_factory.mktemp("detector"), "mmdet", config, steps, small)


@pytest.fixture(scope="session")
def classifier(tmp_path_factory):
    steps = [
        LOAD,
        {"type": "ResizeEdge", "scale": 72, "edge": "short"},
        {"type": "CenterCrop", "crop_size": 64},
        {"type": "PackInputs"},
    ]
    small = {"model.backbone.base_channels": 8, "model.backbone.stem_channels": 8}
    small |= {"model.head.in_channels": 64, "model.head.num_classes": 7}
    config = "resnet/resnet18_8xb32_in1k.py"
    return seeded(tmp_path_factory.mktemp("classifier"), "mmpretrain", config, steps, small)


@pytest.fixture(scope="session")
def segmenter(tmp_path_factory):
    steps = [
        LOAD,
        {"type": "Resize", "scale": (128, 64), "keep_ratio": True},
        {"type": "PackSegInputs"},
    ]
    small = {"model.backbone.base_channels": 8, "model.backbone.stem_channels": 8}
    small |= {"model.decode_head.in_channels": 64, "model.decode_head.channels": 8}
    small |= {"model.decode_head.num_classes": 5, "model.auxiliary_head": None}
    config = "fcn/fcn_r18-d8_4xb2-80k_cityscapes-512x1024.py"
    return seeded(tmp_path_factory.mktemp("segmenter"), "mmseg", config, steps, small)


@pytest.fixture(scope="session")
def tiny_checkpoint(tmp_path_factory):
    return cache(lambda name: MODELS[name].save(tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def tiny_bundle(tiny_checkpoint):
    @cache
    def convert(name):
        file, options = tiny_checkpoint(name), MODELS[name].options
        return graphport.convert(file, file.with_name("bundle"), batch="dynamic", **options)

    return convert
