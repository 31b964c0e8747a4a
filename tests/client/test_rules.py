"""Each rule of pre-processing, selection and masks, in each language, against `run`."""

import numpy as np
import pytest
import torch

import graphport
from graphport_vision import (
    Admission,
    Decoding,
    Detector,
    Level,
    MaskDecoding,
    Preprocess,
    Selection as Nms,
)
from support import heads
from support.clients import LANGUAGES, assert_same_results, replacing

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")


def cases(names, usual):
    """Python takes all. The others take seconds each, so the usual run has ``usual`` alone."""
    return [
        pytest.param(
            name, each, marks=[] if each == "python" or name in usual else pytest.mark.long
        )
        for name in names
        for each in LANGUAGES
    ]


class Probe(torch.nn.Module):
    """A classifier that notices if one pixel of its input is one level off."""

    def __init__(self, channels):
        super().__init__()
        torch.manual_seed(0)
        self.conv = torch.nn.Conv2d(channels, 6, 3, stride=2)

    def forward(self, images):
        return (20 * self.conv(images)).sin().mean((2, 3)) * 10


DYNAMIC = {"size": "dynamic"}
PILLOW = {"library": "pillow"}
RESIZING = {
    "stretch": ({"interpolation": "nearest"}, {"batch": 2}),
    "fit": ({"resize": "fit", "placement": "center", "pad_value": (1.5, 2, 30)}, {}),
    "no enlarging": ({"resize": "fit", "enlarges": False, "placement": "center-half"}, {}),
    "half up": ({"resize": "fit-half-up", "placement": "center-up"}, {"embed_preprocess": True}),
    "area": (
        {"resize": "fit-down", "shrinking_interpolation": "area", "pad_value": (9, 90, 200)},
        {"pixel_format": "planar-rgb"},
    ),
    "only area": ({"interpolation": "area"}, {"outputs": "raw"}),
    "truncated": (
        {"resize": "fit-truncated", "color_order": "BGR", "pad_value": (9, 90, 200)},
        {"pixel_format": "planar-bgr"},
    ),
    "scaled": ({"resize": "fit-scaled", "interpolation": "lanczos"}, {}),
    "grey": ({"resize": "cover", "placement": "center-down", "color_order": "grey"}, {}),
    "crop": ({"resize": "crop-first", "crop_fraction": 0.8, "interpolation": "bicubic"}, {}),
    "floats": ({"floats": True}, {}),
    "pillow": (
        {"resize": "cover", "size": 32, "crop_fraction": 0.9, "placement": "center"}
        | {"interpolation": "bicubic", **PILLOW},
        {},
    ),
    "pillow grey": ({"color_order": "grey", "shrinking_interpolation": "area", **PILLOW}, {}),
    "pillow floats": ({"floats": True, "interpolation": "lanczos", **PILLOW}, {}),
    "pillow nearest": ({"interpolation": "nearest", **PILLOW}, {}),
    **{
        f"varying {rounding}": (
            {"resize": "fit", "size": 64}
            | {"varying": {"limits": (96, 64), "multiple": 8, "rounding": rounding}},
            {"size": "40..88"} if rounding == "down" else DYNAMIC,
        )
        for rounding in ("nearest", "down", "detr", "dpt")
    },
    "not resized": (
        {"resize": "fit", "varying": {"limits": None, "multiple": 4, "least_padding": 1}},
        DYNAMIC,
    ),
}
#: In a browser, OpenCV's rarer filters are computed in floats, and some pixels are one level off.
NEARLY = ("area", "only area", "scaled", "crop")


@pytest.mark.parametrize(("name", "language"), cases(RESIZING, ("pillow", "area")))
def test_pre_processing(name, language, client, photos, out):
    changes, options = RESIZING[name]
    rule = {"size": (32, 40), "mean": (1, 20, 90), "std": (50, 60, 70), **changes}
    module = Probe(1 if rule.get("color_order") == "grey" else 3).eval()
    bundle = graphport.convert(module, out, task="classification", preprocess=rule, **options)
    limit = 5e-3 if language == "javascript" and name in NEARLY else 1e-4
    assert_same_results(client(bundle, language).run(photos), bundle, score=limit)


RULE = Preprocess(
    size=(64, 96),
    resize="fit",
    placement="center-half",
    color_order="BGR",
    mean=(0, 0, 0),
    std=(1, 1, 1),
)
MASK_KINDS = ("cropped", "cropped-binary", "cropped-logits", "whole", "logits", "aligned")


@pytest.fixture
def head(install, out):
    """A bundle whose network gives random maps."""
    install("heads", module="support.heads")

    def convert(decoding=(), admission=(), selection=(), **options):
        reads_factors = "before_factor" in admission
        decoding = {
            "classes": 3,
            "keep_factors": reads_factors,
            "keypoints": 2,
            "keypoint_scores": True,
        } | dict(decoding)
        masks, random = decoding.get("masks"), np.random.default_rng(0)
        widths = {
            "scores": 3 + (decoding.get("activation") == "softmax"),
            "boxes": 4 * decoding.get("bins", 1),
            "factors": 1,
            "keypoints": 4,
            "keypoint_scores": 2,
            **({"mask_coefficients": masks.coefficients} if masks else {}),
        }
        levels, maps = [], {}
        for stride in (8, 16):
            priors = ((4, 4, stride, stride), (0, 0, 2 * stride, stride))
            names = {key: f"{key}_{stride}" for key in widths}
            levels.append(Level(stride=stride, priors=priors, **names))
            for key, width in widths.items():
                shape = (1, 2 * width, 64 // stride, 96 // stride)
                maps[names[key]] = random.normal(key == "boxes", 1, shape)
        if masks:
            maps["prototypes"] = random.normal(0, 2, (1, 3, 8, 12))
        rule = {
            "score_threshold": 0.1,
            "iou_threshold": 0.3,
            "max_detections": 20 if masks else 500,
        }
        nms = Nms(**rule | dict(selection), admission=Admission(**dict(admission)))
        detector = Detector(
            preprocess=RULE, decoding=Decoding(levels=levels, **decoding), selection=nms
        )
        heads.current.update(detector=detector, maps=maps)
        settings = {"loader": "maps", "simplify": False, "outputs": "decoded"} | options
        return graphport.convert("maps", out, **settings)

    return convert


SELECTING = {
    "plain": {},
    "many": {
        "admission": {"factor_threshold": 0.3, "best_class_only": True, "drop_empty_boxes": True}
        | {"limit": 40, "limit_per_level": True, "before_factor": True},
        "selection": {"extent_offset": 1, "clip_to_image": True, "clip_keypoints": True},
        "max_candidates": 60,
    },
    "limit": {"admission": {"limit": 50}, "selection": {"across_classes": True}},
    "limit of boxes": {"admission": {"limit": 50, "limit_boxes": True}},
    "boxes by level": {"admission": {"limit": 20, "limit_boxes": True, "limit_per_level": True}},
    "limit by class": {"admission": {"limit": 20, "limit_per_class": True}},
    "peaks": {"admission": {"peak_window": 3}, "selection": {"iou_threshold": 1}},
    "most of a class": {"max_per_class": 7, "selection": {"score_inclusive": True}},
    "last class": {"admission": {"drop_last_class": True}, "max_detections": 30},
}


@pytest.mark.parametrize(("name", "language"), cases(SELECTING, ("many",)))
def test_selection(name, language, head, client, photos):
    bundle = head(**SELECTING[name])
    assert_same_results(client(bundle, language).run(photos), bundle, rows=1)


def test_the_self_test_finds_that_nms_is_missing(head, client):
    edit = replacing("predict.py", "waiting[overlaps <= ", "waiting[0 * overlaps <= ")
    assert "FAILED" in client(head({"means": (4, 4, 4, 4)}), "python", edit=edit).self_test(
        status=1
    )


ONLY_PYTHON = {
    "soft": {"selection": {"soft": {"method": "linear", "least_score": 0.1}}},
    "gaussian": {"selection": {"soft": {"method": "gaussian", "least_score": 0.1}}},
    "voting": {"selection": {"voting": {"variance": 0.025, "least_overlap": 0.01}}},
    **{
        coder: {"decoding": {"coder": coder, "log_limit": 1.5}, "outputs": "raw"}
        for coder in ("log-distance", "size", "log-size", "yolov3", "yolov5", "corners")
    },
    "bins": {"decoding": {"bins": 4, "activation": "softmax", "clip_margin": 1}, "outputs": "raw"},
    "masks": {
        "decoding": {"stds": (0.5, 0.5, 2, 2), "masks": MaskDecoding(coefficients=3)},
        "outputs": "raw",
    },
}


@pytest.mark.parametrize("name", ONLY_PYTHON)
def test_what_only_python_does(name, head, client, photos):
    bundle = head(**ONLY_PYTHON[name])
    assert_same_results(client(bundle, "python").run(photos), bundle, rows=1)
    with pytest.raises(AssertionError, match="Only the Python client"):
        client(bundle, "cpp")


MASKS = {
    **{kind: ({"kind": kind}, {}) for kind in MASK_KINDS},
    **{kind: ({"kind": kind}, {"outputs": "final"}) for kind in ("box", "box-pixels")},
    "layers": ({"kind": "logits", "layers": (3, 4), "coefficients": 21}, {}),
    "full size": ({"kind": "cropped-logits"}, {"outputs": "final", "full_size_masks": True}),
}


@pytest.mark.parametrize(("name", "language"), cases(MASKS, ("cropped-logits", "box")))
def test_masks(name, language, head, client, photos):
    rule, options = MASKS[name]
    bundle = head({"masks": MaskDecoding(**{"coefficients": 3} | rule)}, **options)
    program = client(bundle, language)
    assert_same_results(program.run(photos), bundle, rows=1)
    assert "passed" in program.self_test()


SEGMENTING = {
    "final": ("{}", "final"),
    "raw": ('{"align_corners": true}', "raw"),
    "threshold": ('{"threshold": 0.8}', "decoded"),
    "corners": ('{"align_corners": true}', "final"),
}


@pytest.mark.parametrize(("name", "language"), cases(SEGMENTING, ("final", "raw")))
def test_segmentation(name, language, lab, client, photos, out):
    settings, outputs = SEGMENTING[name]
    bundle = graphport.convert(
        f"painter:[{settings}, {{}}]", out, loader="lab-painter", outputs=outputs
    )
    program = client(bundle, language)
    assert_same_results(program.run(photos), bundle)
    assert "passed" in program.self_test()
