"""Each family of models, from its source. The conversion compares each with its framework."""

import pytest
import timm
import torch
from torchvision import models

import graphport
from openmmlab.tiny import ALL_MODELS
from support import PHOTOS, reduced, yolos
from support.running import cli, cli_json, statuses
from support.seeded import assert_same_detections, photos, settle


def long(*values):
    return [pytest.param(value, marks=pytest.mark.long) for value in values]


def converted(source, out, **options):
    bundle = graphport.convert(source, out, backend="native", **options)
    assert bundle.verified
    assert bundle.verdict.endswith("native")
    assert [found for name, found in statuses(bundle).items() if "library" in name] == ["passed"]
    return bundle


@pytest.mark.parametrize("name", ["rtmdet", *long("yolov5", "yolov5-letterbox", "resnet")])
def test_openmmlab(name, tmp_path, out):
    converted(ALL_MODELS[name].save(tmp_path), out, **ALL_MODELS[name].options)


@pytest.mark.parametrize("config", ["yolo11n", *long("yolov8n", "yolov5n", "yolo11n-pose")])
def test_ultralytics(config, tmp_path, out):
    pytest.importorskip("graphport_ultralytics")
    with yolos.library():
        path = yolos.checkpoint(config, tmp_path)
        (wanted,) = yolos.predict(path, str(PHOTOS[0])).boxes.data[None].numpy()
    found = graphport.load(converted(path, out))(PHOTOS[0])
    assert_same_detections(wanted[:, :4], wanted[:, 4], wanted[:, 5], found, pixels=1)


@pytest.mark.parametrize("name", ["mobilenet_v3_small", *long("mobilenet_v2", "resnet50")])
def test_torchvision(name, tmp_path, out):
    torch.manual_seed(0)
    model = settle(models.get_model(name, num_classes=7), lambda each: each(photos(224, 224)))
    torch.save(model.state_dict(), tmp_path / "weights.pth")
    converted(f"torchvision/{name}", out, weights=tmp_path / "weights.pth")


@pytest.mark.long
@pytest.mark.parametrize("name", ["mobilenetv1_100", "mobilenetv4_conv_small", "resnet18d"])
def test_modules(name, out):
    torch.manual_seed(0)
    model = settle(timm.create_model(name), lambda each: each(photos(224, 224)))
    converted(model, out, example_inputs=photos(224, 224)[:1])


@pytest.mark.parametrize(
    "options",
    [{"size": "64..160", "batch": "dynamic"}, {"size": 128, "pad_to_stride": True}],
    ids=str,
)
def test_free_axes(options, checkpoint, out):
    first = converted(checkpoint, out, **options).manifest.description
    again = converted(out, out.with_name("again")).manifest.description
    assert again["pad_to_stride"] == first["pad_to_stride"]


def test_int8_is_the_same_on_every_instruction_set(detector, tmp_path, out):
    options = {"precision": "int8", "images": reduced.crops(tmp_path / "photos", 48)}
    bundle = converted(detector.path, out, size=96, max_drop=100, **options)
    assert bundle.manifest.budget.measurements[-1].backend == "native"
    assert cli_json("verify", out, "--native-kernels", "portable")["verified"]
    refused = cli("run", out, PHOTOS[0], "--native-kernels", "mmx", status=2)
    assert "Give one of:" in refused.stderr


def test_masks_are_refused_by_name(tmp_path, out):
    with pytest.raises(graphport.RequestError, match="cannot take masks"):
        graphport.convert(ALL_MODELS["rtmdet-ins"].save(tmp_path), out, backend="native")
