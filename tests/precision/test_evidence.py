"""The budget is kept only where the inputs can show it."""

import shutil

import cv2
import numpy as np
import pytest
import torch
from torch import nn

import graphport
from support import PHOTOS, SHARED, needs_shared, reduced
from support.running import cli, cli_json, statuses

PREPROCESS = {"size": 32, "mean": (128,) * 3, "std": (64,) * 3}


class Bright(nn.Module):
    """It finds the light cells of an image."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 1, 8, 8)
        nn.init.constant_(self.conv.weight, 8 / 192)
        nn.init.constant_(self.conv.bias, 0)
        corners = 8.0 * torch.cartesian_prod(torch.arange(4), torch.arange(4)).flip(1)
        self.register_buffer("boxes", torch.cat([corners, corners + 8], 1))

    def forward(self, images):
        scores = self.conv(images).flatten(2).transpose(1, 2).sigmoid()
        return self.boxes + scores * 0, scores


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bright") / "model"
    return graphport.convert(Bright(), folder, task="detection", preprocess=PREPROCESS)


def patterns(folder, count, brightest=255, seed=0):
    folder.mkdir(exist_ok=True)
    random = np.random.default_rng(seed)
    for number in range(count):
        cells = random.integers(0, brightest + 1, (4, 4, 1), np.uint8)
        cv2.imwrite(str(folder / f"{seed}-{number}.png"), cells.repeat(8, 0).repeat(8, 1))
    return folder


def refusal(model, out, images, **options):
    with pytest.raises(graphport.VerificationError) as caught:
        graphport.convert(model, out, precision="int8", images=images, **options)
    assert not out.exists()
    assert "--no-verify" in caught.value.fix
    return caught.value


def test_enough_different_images_pass(model, out, tmp_path):
    bundle = graphport.convert(model, out, precision="int8", images=patterns(tmp_path / "a", 45))
    assert bundle.verified
    assert bundle.manifest.budget.measurements[0].inputs == 30


@pytest.mark.parametrize("count", [3, 8, 44])
def test_fewer_are_too_little_evidence(count, model, out, tmp_path):
    error = refusal(model, out, patterns(tmp_path / "a", count))
    assert "Too few images" in error.cause or "Too little evidence" in error.cause
    assert "or more typical images" in error.fix


def test_images_with_no_objects_show_nothing(model, out, tmp_path):
    dark = patterns(tmp_path / "a", 60, brightest=40)
    assert "finds almost nothing" in refusal(model, out, dark).cause
    assert "show something that" in refusal(model, out, patterns(dark, 9, seed=1)).cause


def test_near_copies_count_once(model, out, tmp_path):
    (folder := tmp_path / "copies").mkdir()
    photo, random = cv2.imread(str(PHOTOS[0])), np.random.default_rng(0)
    for number in range(60):
        noisy = photo * random.uniform(0.8, 1) + random.normal(0, 6, photo.shape)
        copy = noisy.clip(0, 255).astype(np.uint8)[:, :: random.choice([1, -1])]
        cv2.imwrite(str(folder / f"{number}.jpg"), copy)
    assert "1 different ones" in refusal(model, out, folder).cause


def test_a_near_copy_of_a_stored_sample_is_not_unseen(model, out, tmp_path):
    images = patterns(tmp_path / "a", 50)
    graphport.write_dataset(model, tmp_path / "set.h5", format="tensorrt-h5", images=images)
    for path in images.iterdir():
        cv2.imwrite(str(path), cv2.imread(str(path)) // 10 * 9)
    assert "Only 0 different" in refusal(model, out, images, calibration=tmp_path / "set.h5").cause


def test_a_model_that_was_never_measured_is_not_passed_on(model, out, tmp_path):
    cli(
        model.path,
        "--precision",
        "int8",
        "--images",
        patterns(tmp_path / "a", 3),
        "--no-verify",
        "-o",
        out,
    )
    assert "budget check cannot decide" in cli("verify", out, status=1).stderr
    assert "never measured" in cli("triton", out, "-o", tmp_path / "models", status=1).stderr
    cli("triton", out, "-o", tmp_path / "models", "--no-verify")


@pytest.mark.usefixtures("lab")
def test_the_results_of_a_reduced_model_can_fail(model, out, tmp_path, monkeypatch):
    options = {"precision": "int8", "backend": "strictcard", "max_drop": 100}
    options["images"] = patterns(tmp_path / "a", 45)
    assert statuses(graphport.convert(model, out, **options))["int8 results"] == "passed"
    monkeypatch.setenv("LAB_CARD_GAIN", "-1")
    with pytest.raises(graphport.VerificationError) as caught:
        graphport.convert(model, out, **options)
    assert {c.name: c.status for c in caught.value.checks}["int8 results"] == "failed"


def test_a_second_candidate_on_the_same_inputs_is_reported_with_a_correction(out, tmp_path):
    source = reduced.chain(tmp_path / "chain.onnx")
    quiet = reduced.arrays(tmp_path / "quiet", 8, gain=0.45, x=(1, 8, 12, 12))
    graphport.write_dataset(source, tmp_path / "set.h5", format="tensorrt-h5", images=quiet)
    images = reduced.arrays(tmp_path / "loud", 16, seed=1, x=(1, 8, 12, 12))
    flags = ("--precision", "int8", "--calibration", tmp_path / "set.h5", "--images", images)
    budget = cli_json(source, *flags, "--max-drop", 8, "-o", out)["budget"]
    (measured,) = budget["measurements"]
    assert measured["candidates"] == len(budget["attempts"]) > 1
    assert measured["correction"] > 0
    plain = measured["before"] - measured["after"]
    assert measured["drop"] == pytest.approx(plain + measured["correction"], abs=0.002)


@needs_shared
@pytest.mark.parametrize(
    ("weights", "images", "count"),
    [
        ("scrfd/det_500m.onnx", "widerface_val", 50),
        pytest.param("rtmdet/rtmdet_nano_person.pth", "coco_val2017", 64, marks=pytest.mark.long),
        pytest.param("yolov5/yolov5n_mmyolo.pth", "coco_val2017", 64, marks=pytest.mark.long),
    ],
)
def test_a_good_model_needs_no_more_than_these(weights, images, count, out, tmp_path):
    (folder := tmp_path / "images").mkdir()
    for path in sorted((SHARED / "data/images" / images).rglob("*.jpg"))[::2][:count]:
        shutil.copy(path, folder)
    source = SHARED / "data/weights" / weights
    assert graphport.convert(source, out, precision="int8", images=folder).verified
