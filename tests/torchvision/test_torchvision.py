"""Seeded, fine-tuned models by name, against torchvision's own transforms and forward pass."""

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import models
from torchvision.transforms.functional import to_tensor

import graphport
from support import PHOTOS
from support.seeded import assert_same_detections, photos, settle

PICTURE = Image.open(PHOTOS[1]).convert("RGB").crop((0, 0, 301, 214))
IMAGE = np.array(PICTURE)[..., ::-1].copy()
ALONE = {"weights_backbone": None}


def long(*values):
    return [pytest.param(*np.atleast_1d(each).tolist(), marks=pytest.mark.long) for each in values]


def fine_tuned(name, folder, classes=3, **settings):
    torch.manual_seed(0)
    model = models.get_model(name, num_classes=classes, **settings)
    for key, parameter in model.named_parameters():
        if "cls_logits" in key:  # its first scores would all be far below the threshold
            parameter.data.normal_(0, 0.03)
        elif key == "classifier.4.weight":  # or one class would win everywhere
            parameter.data -= parameter.data.mean(1, keepdim=True)
    settle(model, lambda each: each(photos(224, 224)))
    torch.save(model.state_dict(), folder / "weights.pth")
    return model, folder / "weights.pth"


def convert(name, weights, out, **options):
    bundle = graphport.convert(f"torchvision/{name}", out, weights=weights, **options)
    assert bundle.verified
    return graphport.load(bundle)(IMAGE)


@pytest.mark.parametrize("name", ["resnet18", *long("efficientnet_b0", "swin_t", "vit_b_32")])
@torch.no_grad()
def test_classes(name, tmp_path, out):
    model, weights = fine_tuned(name, tmp_path)
    if name == "vit_b_32":  # whose head starts at 0
        model.heads.head.reset_parameters()
        torch.save(model.state_dict(), weights)
    found = convert(name, weights, out, labels=["a", "b", "c"])
    wanted = model(models.get_model_weights(name).DEFAULT.transforms()(PICTURE)[None]).softmax(1)[0]
    np.testing.assert_allclose(found.scores, wanted[found.labels.tolist()], atol=1e-4)


@torch.no_grad()
def test_one_logit_gets_a_sigmoid(tmp_path, out):
    model, weights = fine_tuned("resnet18", tmp_path, classes=1)
    wanted = model(models.ResNet18_Weights.DEFAULT.transforms()(PICTURE)[None]).sigmoid()[0]
    np.testing.assert_allclose(convert("resnet18", weights, out).scores, wanted, atol=1e-4)


@torch.no_grad()
def test_a_stated_preprocessing(tmp_path, out):
    model, weights = fine_tuned("resnet18", tmp_path)
    found = convert(
        "resnet18", weights, out, preprocess=["size=64", "resize=stretch", "mean=0", "std=255"]
    )
    wanted = model(to_tensor(PICTURE.resize((64, 64), Image.BILINEAR))[None]).softmax(1)[0]
    np.testing.assert_allclose(found.scores, wanted[found.labels.tolist()], atol=1e-4)


def test_stock_weights_come_from_torchvisions_cache_with_their_names(tmp_path, out, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    stock = models.ResNet18_Weights.DEFAULT
    cached = tmp_path / "hub/checkpoints" / stock.url.rpartition("/")[2]
    cached.parent.mkdir(parents=True)
    fine_tuned("resnet18", tmp_path, 1000)[1].rename(cached)
    found = convert("resnet18", None, out)
    with torch.no_grad():
        wanted = models.resnet18(weights=stock).eval()(stock.transforms()(PICTURE)[None])
    assert found.names[0] == stock.meta["categories"][wanted.argmax()]


@pytest.mark.parametrize("name", long("lraspp_mobilenet_v3_large", "deeplabv3_mobilenet_v3_large"))
@torch.no_grad()
def test_masks(name, tmp_path, out):
    model, weights = fine_tuned(name, tmp_path, **ALONE)
    found = convert(name, weights, out, outputs="raw")
    scores = model(models.get_model_weights(name).DEFAULT.transforms()(PICTURE)[None])["out"]
    wanted = torch.nn.functional.interpolate(scores, IMAGE.shape[:2], mode="bilinear")[0].argmax(0)
    assert np.mean(found.mask != wanted.numpy()) < 1e-3
    assert len(found.areas()) > 1


@pytest.mark.parametrize(
    "name",
    [
        "ssdlite320_mobilenet_v3_large",
        "fasterrcnn_mobilenet_v3_large_320_fpn",
        *long("ssd300_vgg16", "retinanet_resnet50_fpn_v2", "fcos_resnet50_fpn"),
        *long("fasterrcnn_resnet50_fpn_v2"),
        *long("maskrcnn_resnet50_fpn_v2"),
    ],
)
@torch.no_grad()
def test_detections(name, tmp_path, out):
    model, weights = fine_tuned(name, tmp_path, **ALONE)
    found, (wanted,) = convert(name, weights, out), model([to_tensor(PICTURE)])
    pairs = assert_same_detections(wanted["boxes"], wanted["scores"], wanted["labels"], found)
    if "masks" in wanted:
        masks = wanted["masks"][:, 0].numpy() > 0.5
        assert sum(np.sum(masks[row] != found.masks[at]) for row, at in pairs) < 0.01 * masks.sum()


@pytest.mark.parametrize(
    "name",
    long(
        "resnet18",
        "lraspp_mobilenet_v3_large",
        "ssdlite320_mobilenet_v3_large",
        "fcos_resnet50_fpn",
        "fasterrcnn_mobilenet_v3_large_320_fpn",
        "maskrcnn_resnet50_fpn_v2",
    ),
)
def test_the_dynamo_exporter(name, tmp_path, out):
    _, weights = fine_tuned(name, tmp_path, **({} if name == "resnet18" else ALONE))
    size = {"size": "128..256"} if name.startswith(("fcos", "lraspp", "faster", "mask")) else {}
    convert(name, weights, out, exporter="dynamo", batch="1..2", **size)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("resnet19", {}, "Did you mean resnet18"),
        ("resnet18", {"weights": "V3"}, "IMAGENET1K_V1"),
        ("resnet34", {}, "missing from the checkpoint"),
        ("resnet18", {"task": "detection"}, "is classification"),
    ],
)
def test_refusals(name, options, message, tmp_path, out):
    torch.save(models.resnet18().state_dict(), tmp_path / "weights.pth")
    with pytest.raises(graphport.RequestError, match=message):
        graphport.convert(
            f"torchvision/{name}", out, **{"weights": tmp_path / "weights.pth"} | options
        )


@pytest.mark.long
@torch.no_grad()
def test_a_module_that_returns_finished_detections(tmp_path, out):
    settings = {"min_size": 160, "max_size": 160, "rpn_post_nms_top_n_test": 20, **ALONE}
    model, _ = fine_tuned("fasterrcnn_mobilenet_v3_large_320_fpn", tmp_path, **settings)
    described = {"task": "detection", "preprocess": {"size": 160, "mean": 0, "std": 255}}
    bundle = graphport.convert(model, out, labels=["none", "a", "b"], **described)
    picture = PICTURE.resize((160, 160))
    found, (wanted,) = (
        graphport.load(bundle)(np.array(picture)[..., ::-1]),
        model([to_tensor(picture)]),
    )
    assert_same_detections(wanted["boxes"], wanted["scores"], wanted["labels"], found)
