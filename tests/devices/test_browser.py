"""The guide's code for onnxruntime-web, run as it is written, under node."""

import json
import os
import subprocess

import cv2
import numpy as np
import pytest

import graphport
from manual.pages import blocks
from support import PHOTOS

CALLER = """
import { readFileSync } from "node:fs";
import { load } from "./detector.mjs";
const detect = await load(readFileSync("out/model.onnx"));
const image = { data: readFileSync("pixels"), width: 128, height: 96 };
console.log(JSON.stringify(await detect(image)));
"""


@pytest.mark.parametrize("nms", ["standard", "plain"])
def test_a_detector_gives_the_results_of_run(nms, detector, tmp_path, out):
    modules = os.environ.get("GRAPHPORT_NODE_MODULES") or pytest.skip("no onnxruntime-web")
    options = {"size": "96x128", "batch": 1, "embed_preprocess": True, "nms": nms}
    bundle = graphport.convert(detector.path, out, **options)
    image = cv2.resize(cv2.imread(str(PHOTOS[0])), (128, 96))
    cv2.imwrite(str(tmp_path / "photo.png"), image)
    (tmp_path / "pixels").write_bytes(cv2.cvtColor(image, cv2.COLOR_BGR2RGBA).tobytes())
    (tmp_path / "node_modules").symlink_to(modules)
    (tmp_path / "detector.mjs").write_text(blocks("browser", "js")[0])
    (tmp_path / "main.mjs").write_text(CALLER)
    found = json.loads(subprocess.check_output(["node", "main.mjs"], cwd=tmp_path, timeout=120))
    wanted = graphport.load(bundle)(tmp_path / "photo.png")
    assert len(found) == len(wanted) > 0
    np.testing.assert_allclose([each["score"] for each in found], wanted.scores, atol=1e-4)
    np.testing.assert_allclose([each["box"] for each in found], wanted.boxes, atol=0.05)
