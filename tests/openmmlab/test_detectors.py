"""A small RetinaNet under other configs: pipelines, selection, users' classes, and refusals."""

import copy
import json
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image

import graphport
from graphport_mmconfig._reader import parse_config
from graphport_openmmlab import register_head
from graphport_openmmlab._detectors.registry import describer_of
from graphport_torch import read_checkpoint
from support import PHOTOS
from support.openmmlab import seeded_checkpoint, stock_config
from support.running import declared

SMALL = {
    "model.backbone": {"base_channels": 8, "stem_channels": 8},
    "model.neck": {"in_channels": [8, 16, 32, 64], "out_channels": 8},
    "model.bbox_head": {"in_channels": 8, "feat_channels": 8, "stacked_convs": 1, "num_classes": 3},
    "model.test_cfg": {"nms_pre": 20, "max_per_img": 30},
}
KEEP_RATIO = {"type": "Resize", "scale": [160, 96], "keep_ratio": True}
SQUARE = {"type": "Resize", "scale": [96, 96], "keep_ratio": True}
CENTRE_PAD = {"type": "RandomCenterCropPad", "ratios": None, "border": None, "test_mode": True}
CENTRE_PAD |= {"mean": [1, 20, 99], "std": [1, 1, 1], "to_rgb": True}
CENTRE_PAD |= {"test_pad_mode": ["logical_or", 31], "test_pad_add_pix": 1}

CUSTOM = """
from mmdet.models.dense_heads import RetinaHead
from mmdet.registry import MODELS

@MODELS.register_module(force=True)
class RenamedHead(RetinaHead):
    def loss_by_feat(self):
        pass

@MODELS.register_module(force=True)
class ShyHead(RetinaHead):
    def predict_by_feat(self, scores, *others, **settings):
        return super().predict_by_feat([each - 1 for each in scores], *others, **settings)
"""


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    overrides = {f"{at}.{key}": value for at, part in SMALL.items() for key, value in part.items()}
    path = tmp_path_factory.mktemp("retina") / "model.pth"
    return seeded_checkpoint(path, "mmdet", "retinanet/retinanet_r18_fpn_1x_coco.py", overrides)


@pytest.fixture
def convert(weights, tmp_path, out):
    """Converts with a config of these pipeline steps and top-level settings."""
    model = parse_config(read_checkpoint(weights).config_text, name="embedded")["model"]

    def convert(steps=(KEEP_RATIO,), top=None, source=weights, **options):
        pipeline = [{"type": "LoadImageFromFile"}, *steps, {"type": "PackDetInputs"}]
        config = {"model": copy.deepcopy(model), "test_pipeline": pipeline, **(top or {})}
        (tmp_path / "config.json").write_text(json.dumps(config))
        return graphport.convert(source, out, config=tmp_path / "config.json", **options)

    return convert


@pytest.fixture
def odd_images(tmp_path):
    random = np.random.default_rng(0)
    photo = Image.open(PHOTOS[0])
    for index in range(6):
        photo.resize(random.integers(40, 200, 2).tolist()).save(tmp_path / f"{index}.png")
    return sorted(tmp_path.glob("*.png"))


@pytest.mark.parametrize(
    ("steps", "options"),
    [
        ([KEEP_RATIO], {"batch": "1..2", "opset": 11}),
        ([KEEP_RATIO], {"size": "64x128", "embed_preprocess": True, "outputs": "decoded"}),
        ([KEEP_RATIO], {"size": "64x128", "stretch": True, "outputs": "raw"}),
        ([KEEP_RATIO, {"type": "Pad", "size_divisor": 64, "pad_val": {"img": [1, 2, 3]}}], {}),
        ([SQUARE, {"type": "Pad", "pad_to_square": True, "pad_val": 114}], {"size": "64..128"}),
    ],
)
def test_each_input_is_the_tensor_that_the_codebase_makes(convert, steps, options, odd_images):
    assert convert(steps, images=odd_images, **options).verified


def test_the_size_is_free_where_the_pipelines_is(convert):
    bundle = convert()
    assert declared(bundle.model)["images"] == [1, 3, "height", "width"]
    assert bundle.manifest.labels == ("kind 0", "kind 1", "kind 2")
    assert "astronaut at 128x96" in str(
        np.load(bundle.path / "source/results.npz")["index"].tobytes()
    )


def test_a_fixed_size_keeps_the_ratio_and_the_pad_value(convert):
    steps = [SQUARE, {"type": "Pad", "size": [96, 96], "pad_val": 114}]
    predictor = graphport.load(convert(steps, size=128, verify=False))
    wide = np.asarray(Image.open(PHOTOS[2]).resize((128, 72)))
    padded = np.full((128, 128, 3), 114, np.uint8)
    padded[:72] = wide
    doubled = wide.repeat(2, 0).repeat(2, 1)
    assert len(predictor(padded))
    np.testing.assert_allclose(predictor(doubled).boxes, 2 * predictor(padded).boxes, atol=0.01)


def test_a_wrong_candidate_limit_would_be_seen(convert, monkeypatch):
    from graphport_openmmlab._detectors import heads

    monkeypatch.setattr(heads, "_candidate_limit", lambda head: 3)
    with pytest.raises(graphport.VerificationError, match="selection check failed"):
        convert(size=96)


def test_class_names_come_from_the_config_or_its_data_set(convert, weights, tmp_path):
    torch.save(torch.load(weights)["state_dict"], tmp_path / "bare.pth")
    options = {"source": tmp_path / "bare.pth", "size": 64, "verify": False}
    dataset = {"type": "CocoDataset", "metainfo": {"classes": ["a", "b", "c"]}, "ann_file": "gone"}
    assert convert(top={"test_dataloader": {"dataset": dataset}}, **options).manifest.labels == (
        "a",
        "b",
        "c",
    )
    unnamed = convert(top={"test_dataloader": {"dataset": {"type": "CocoDataset"}}}, **options)
    assert unnamed.manifest.labels == ("0", "1", "2")
    with pytest.raises(graphport.RequestError, match="holds no config"):
        graphport.convert(tmp_path / "bare.pth", tmp_path / "other")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cfg_options": "model.bbox_head.num_classes=80"}, r"retina_cls(.|\n)*have 3 classes"),
        ({"cfg_options": "model.test_cfg.nms.type=nms_match"}, "test_cfg.nms.* is not supported"),
        ({"cfg_options": "model.test_cfg.min_bbox_size=4"}, "min_bbox_size=4 is not supported"),
        (
            {"cfg_options": "model.bbox_head.bbox_coder.type=LegacyDeltaXYWHBBoxCoder"},
            "coder mmdet.Legacy",
        ),
        ({"cfg_options": "model.bbox_head.anchor_generator.strides=[4,8,16,32,64]"}, "stride of 4"),
        ({"cfg_options": "model.neck.type=Nonesuch"}, "cannot build the model.*Nonesuch"),
        (
            {"steps": [KEEP_RATIO, {"type": "Albu"}]},
            r"step Albu is not supported(.|\n)*Resize then Pad",
        ),
        ({"steps": [{**KEEP_RATIO, "scale_factor": 2}]}, "scale_factor=2"),
        ({"steps": [{**KEEP_RATIO, "scale": "big"}]}, "settings cannot be used"),
        ({"steps": [CENTRE_PAD]}, "only with CenterNet"),
        ({"top": {"data": {}, "img_norm_cfg": {}}}, "older generation"),
        ({"top": {"default_scope": "mmdet3d"}}, "for mmdet3d"),
        ({"size": 100}, "nearest that works is 96"),
    ],
)
def test_what_is_not_supported_is_named(convert, settings, message):
    with pytest.raises(graphport.RequestError, match=message):
        convert(**settings, ignore_embedded_config=True)


@pytest.mark.parametrize(
    "neck",
    [
        {"type": "os.mkdir", "path": "ran"},
        {"type": "CameraMotionCompensation", "warp_mode": "open('ran', 'w')"},
        {"type": "FPN", "_scope_": "some_package"},
        {"type": "this"},
    ],
)
def test_a_config_cannot_name_code(neck, weights, tmp_path, out, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = parse_config(read_checkpoint(weights).config_text, name="embedded")
    config["model"]["neck"] = neck
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(graphport.RequestError, match=r"would run code(.|\n)*--trust-config"):
        graphport.convert(weights, out, config="config.json")
    assert not (tmp_path / "ran").exists()


def test_a_users_own_heads(convert, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "my_heads.py").write_text(CUSTOM)
    options = {"top": {"custom_imports": {"imports": ["my_heads"]}}, "size": 96}
    with pytest.raises(graphport.RequestError, match=r"custom_imports(.|\n)*--trust-config"):
        convert(**options)
    assert "my_heads" not in sys.modules

    options["trust_config"] = True
    assert convert(cfg_options="model.bbox_head.type=RenamedHead", **options).verified
    options["cfg_options"] = "model.bbox_head.type=ShyHead"
    with pytest.raises(graphport.RequestError, match=r"ShyHead is not supported.*predict_by_feat"):
        convert(**options)

    @register_head("my_heads.ShyHead")
    def describe(head, outputs):
        parent = describer_of(sys.modules["my_heads"].RetinaHead)(head, outputs)
        lowered = lambda maps: parent.arrange([[each - 1 for each in maps[0]], maps[1]])  # noqa: E731
        return replace(parent, arrange=lowered)

    assert convert(**options).verified


def test_weights_of_an_older_generation_are_called_so(convert, weights, tmp_path, out):
    renamed = {
        key.replace("retina_", "old_"): each
        for key, each in torch.load(weights)["state_dict"].items()
    }
    torch.save({"meta": {"mmdet_version": "2.25.0"}, "state_dict": renamed}, tmp_path / "old.pth")
    for attempt in (convert, partial(graphport.convert, output=out)):
        with pytest.raises(graphport.RequestError, match=r"from mmdet 2\.x, an older generation"):
            attempt(source=tmp_path / "old.pth")


def test_an_unsupported_detector_is_refused_before_its_weights_are_read(weights, out):
    config = stock_config("mmdet", "fast_rcnn/fast-rcnn_r50_fpn_1x_coco.py")
    with pytest.raises(graphport.RequestError, match="proposals"):
        graphport.convert(weights, out, config=config)


def test_centernet_pads_each_image_to_its_own_size(tmp_path, out, odd_images):
    small = {"model.backbone.base_channels": 8, "model.backbone.stem_channels": 8}
    small |= {"model.neck.in_channels": 64, "model.neck.num_deconv_filters": (8, 8, 8)}
    small |= {
        f"model.bbox_head.{key}": 8 for key in ("in_channels", "feat_channels", "num_classes")
    }
    config = "centernet/centernet_r18_8xb16-crop512-140e_coco.py"
    source = seeded_checkpoint(tmp_path / "model.pth", "mmdet", config, small)
    assert graphport.convert(source, out, size="32..224", images=odd_images).verified


def test_the_shortcuts_keep_a_limit_for_each_level_and_nine_anchors(convert):
    steps = (SQUARE, {"type": "Pad", "size": [96, 96]})
    assert convert(steps, select_first=True, pad_to_stride=True, batch="1..3").verified
