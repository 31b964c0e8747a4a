"""Trained detectors, beside what mmdet and mmyolo gave with compiled mmcv."""

import json

import numpy as np
import pytest

import graphport
from support import SHARED, needs_shared
from support.running import cli_json

pytestmark = needs_shared
COCO = SHARED / "data/images/coco_val2017"


@pytest.mark.parametrize(
    ("name", "ap"), [("rtmdet/rtmdet_nano_person", 39.32), ("yolov5/yolov5n_mmyolo", 29.80)]
)
def test_the_codebases_detections_and_ap(name, ap, tmp_path):
    source = SHARED / "data/weights" / name
    references = json.loads(source.with_suffix(".reference.json").read_text())
    for options in ({}, {"batch": "dynamic"}):
        bundle = graphport.convert(source.with_suffix(".pth"), tmp_path / "out", **options)
        assert bundle.verified
        results = graphport.load(bundle)([COCO / "images" / each["image"] for each in references])
        for reference, result in zip(references, results, strict=True):
            expected, found = reference["detections"], result.above(0.05)
            assert len(found) == len(expected), reference["image"]
            for each in expected:
                same = (found.labels == each["label"]) & (abs(found.scores - each["score"]) < 1e-3)
                assert np.abs(found.boxes[same] - each["box"]).max(1).min() < 0.05

        labelled = ["--images", COCO / "images", "--annotations", COCO / "instances_val2017.json"]
        metrics = cli_json("eval", bundle.path, *labelled)
        print(options, metrics)
        assert metrics["AP"] == pytest.approx(ap, abs=0.1)
