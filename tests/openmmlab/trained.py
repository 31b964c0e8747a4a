"""Trained detectors, beside what mmdet and mmyolo gave with compiled mmcv."""

import json

import numpy as np
import pytest

import graphport
from support import SHARED
from support.running import cli_json

COCO = SHARED / "data/images/coco_val2017"
RTMDET, YOLOV5 = "rtmdet/rtmdet_nano_person", "yolov5/yolov5n_mmyolo"
AP = {RTMDET: 39.32, YOLOV5: 29.80}


def convert_and_compare(name, out, **options):
    source = SHARED / "data/weights" / name
    references = json.loads(source.with_suffix(".reference.json").read_text())
    bundle = graphport.convert(source.with_suffix(".pth"), out, **options)
    assert bundle.verified
    results = graphport.load(bundle)([COCO / "images" / each["image"] for each in references])
    for reference, result in zip(references, results, strict=True):
        expected, found = reference["detections"], result.above(0.05)
        assert len(found) == len(expected), reference["image"]
        for each in expected:
            same = (found.labels == each["label"]) & (abs(found.scores - each["score"]) < 1e-3)
            assert np.abs(found.boxes[same] - each["box"]).max(1).min() < 0.05
    return bundle


def assert_same_ap(name, bundle):
    labelled = ["--images", COCO / "images", "--annotations", COCO / "instances_val2017.json"]
    assert cli_json("eval", bundle.path, *labelled)["AP"] == pytest.approx(AP[name], abs=0.1)
