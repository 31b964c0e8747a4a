"""The segmentation task, on a toy network."""

import json

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

import graphport
from graphport_vision import Preprocess, Segmenter
from support import PHOTOS
from support.painter import predict
from support.running import cli, cli_json, declared, statuses

PLUGIN = """
from graphport.plugin import Claim, Loader, deferred, hookimpl

GRAPHPORT_API = 1

@hookimpl
def graphport_loaders():
    yield Loader(
        name="painter",
        summary="painter:JSON",
        claim=lambda source: Claim.SPECIFIC if source.text.startswith("painter:") else Claim.NONE,
        load=deferred("support.painter:load"),
    )
"""
RED, GREEN, BLUE = (0, 0, 255), (0, 255, 0), (255, 0, 0)


@pytest.fixture
def convert(install, out):
    install("painter", source=PLUGIN)

    def convert(truth=None, claimed=None, **options):
        return graphport.convert(
            f"painter:{json.dumps([truth or {}, claimed or {}])}", out, **options
        )

    return convert


CORNERS, ONE_CHANNEL = {"align_corners": True}, {"threshold": 0.3}


@pytest.mark.parametrize(
    ("truth", "options", "shapes"),
    [
        (CORNERS, {"outputs": "raw"}, {"logits": [16, 16]}),
        (ONE_CHANNEL, {"outputs": "decoded", "opset": 11}, {"scores": [64, 64]}),
        ({}, {"embed_preprocess": True, "batch": "dynamic"}, {"mask": [64, 64]}),
        (CORNERS, {"size": "32..100", "batch": 2}, {"mask": ["height", "width"]}),
        (ONE_CHANNEL, {"opset": 11}, {"mask": [64, 64]}),
    ],
    ids=["raw", "decoded", "final", "free", "one-channel"],
)
def test_each_form_gives_the_sources_mask(convert, truth, options, shapes):
    bundle = convert(truth, **options)
    assert set(statuses(bundle).values()) == {"passed"}
    assert {k: v[-2:] for k, v in declared(bundle.model).items() if k != "images"} == shapes
    image = cv2.imread(str(PHOTOS[0]))
    expected = predict(image, (64, 64), **truth)
    wanted = expected.mask
    if "mask" in shapes:
        scores = torch.from_numpy(expected.scores)
        labels = scores.sigmoid() > 0.3 if "threshold" in truth else scores.argmax(1, keepdim=True)
        height, width = (int(side * 64 / max(wanted.shape) + 0.5) for side in wanted.shape)
        steps = [
            np.linspace(0, old - 1, new)
            if "align_corners" in truth
            else (np.arange(new) + 0.5) * old / new - 0.5
            for old, new in zip((height, width), wanted.shape, strict=True)
        ]
        wanted = labels[0, 0].numpy()[np.ix_(*(np.floor(s + 0.5).astype(int) for s in steps))]
    mask = graphport.load(bundle)(image).mask
    assert mask.dtype == np.int32
    assert len(np.unique(wanted)) > 1
    assert np.mean(mask != wanted) < 1e-3  # exact ties, which 8-bit colours have


@pytest.mark.parametrize(
    ("truth", "claimed", "outputs", "check"),
    [
        ({}, CORNERS, "final", "network"),
        (ONE_CHANNEL, {"threshold": 0.31}, "decoded", "results"),
        (ONE_CHANNEL, {"threshold": 0.4}, "final", "results"),
    ],
)
def test_a_wrong_description_fails(convert, out, truth, claimed, outputs, check):
    with pytest.raises(graphport.VerificationError, match=f"The {check} check failed"):
        convert(truth, claimed, outputs=outputs)
    assert not out.exists()


def test_a_segmenter_cannot_crop():
    preprocess = Preprocess(
        size=(64, 64), resize="cover", color_order="RGB", mean=(0, 0, 0), std=(1, 1, 1)
    )
    with pytest.raises(graphport.RequestError, match="crops"):
        Segmenter(preprocess=preprocess)


def test_a_graph_that_picks_the_wrong_class_fails(convert, lab):
    with pytest.raises(graphport.VerificationError, match=r"The mask check failed.* pixels differ"):
        convert(fault="lowest_class")


def test_a_bundle_changes_form_and_keeps_the_sources_results(convert, tmp_path):
    again = graphport.convert(convert().path, tmp_path / "again", outputs="raw")
    assert statuses(again)["source"] == "passed"
    assert again.verified


def test_a_disc_stays_round_and_in_place(convert, tmp_path):
    image = np.full((300, 600, 3), BLUE, np.uint8)
    disc = cv2.circle(image, (400, 150), 100, RED, -1)[..., 2] > 0
    cv2.imwrite(str(path := tmp_path / "disc.png"), image)
    bundle = convert(size=512).path
    (found,) = cli_json("run", bundle, path, "--draw", tmp_path / "drawn")
    runs = found["mask"]
    mask = np.repeat(runs["labels"], runs["lengths"]).reshape(runs["size"])
    assert mask.shape == (300, 600)
    assert np.count_nonzero((mask == 0) != disc) < 0.02 * disc.sum()
    assert found["classes"][1] == {"label": 0, "name": "red", "pixels": np.sum(mask == 0)}
    assert graphport.load(bundle)(path).lines()[1].split() == [f"{np.mean(mask == 0):.1%}", "red"]
    drawn = cv2.imread(str(tmp_path / "drawn" / "disc.png"))
    assert drawn.shape == image.shape
    assert (drawn != image).any(2).all()
    assert (
        "--min-score does not apply"
        in cli("run", bundle, path, "--min-score", 0.5, status=2).stderr
    )


@pytest.fixture
def labelled(tmp_path):
    """One image, red on the left and green on the right; and a way to write its labels."""
    images, labels = tmp_path / "images", tmp_path / "labels"
    images.mkdir()
    labels.mkdir()
    cv2.imwrite(str(images / "a.bmp"), np.uint8([[RED] * 32 + [GREEN] * 32] * 64))

    def write(array, name="a.png"):
        Image.fromarray(np.uint8(array)).save(labels / name)
        return "--images", images, "--annotations", labels

    return write


@pytest.mark.parametrize("shift", [0, 1])
def test_miou_leaves_out_ignored_pixels_and_absent_classes(convert, labelled, shift):
    bundle = convert(claimed={"reduce_zero_label": bool(shift)})
    row = [0 + shift] * 40 + [1 + shift] * 16 + [255] * 4 + [0 if shift else 255] * 4
    assert cli_json("eval", bundle.path, *labelled([row] * 64)) == pytest.approx(
        {"mIoU": 50 * (32 / 40 + 16 / 24), "mAcc": 90, "aAcc": 100 * 48 / 56, "images": 1}
    )


def test_labels_that_do_not_fit_are_refused(convert, labelled):
    bundle = convert().path
    for array, name, message in [
        (np.zeros((64, 64)), "b.png", "is named like an image"),
        (np.zeros((8, 64)), "a.png", "is 8x64, but its image is 64x64"),
        (np.zeros((64, 64, 3)), "a.png", "holds colours"),
        (np.full((64, 64), 3), "a.png", "holds the label 3"),
    ]:
        assert message in " ".join(
            cli("eval", bundle, *labelled(array, name), status=2).stderr.split()
        )
