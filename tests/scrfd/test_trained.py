"""The trained checkpoints on real faces, beside insightface itself."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

import graphport
from support import SHARED, needs_shared
from support.running import cli, cli_json

pytestmark = needs_shared
WEIGHTS = SHARED / "data/weights/scrfd"
WIDER = SHARED / "data/images/widerface_val"
IMAGES = sorted(WIDER.rglob("*.jpg"))


def insightface(model, images):
    python = os.environ.get("GRAPHPORT_INSIGHTFACE_PYTHON")
    if not python:
        pytest.skip("GRAPHPORT_INSIGHTFACE_PYTHON names no Python with insightface; nox sets it")
    script = Path(__file__).with_name("insightface_client.py")
    found = json.loads(subprocess.check_output([python, script, model, *images]))
    return [
        np.hstack(
            [np.reshape(each["boxes"], (-1, 5))[:, :4], np.reshape(each["keypoints"], (-1, 10))]
        )
        for each in found
    ]


def share_found(wanted, among):
    """How many faces have one whose corners and keypoints all lie within half a pixel."""
    gaps = [
        np.abs(others - face).max(1).min(initial=np.inf)
        for faces, others in zip(wanted, among, strict=True)
        for face in faces
    ]
    print(f"{sum(gap <= 0.5 for gap in gaps)} of {len(gaps)} faces; largest gap {max(gaps):.4f}")
    return np.mean(np.array(gaps) <= 0.5)


@pytest.mark.parametrize(
    ("checkpoint", "published"),
    [
        ("scrfd_500m_bnkps.pth", "det_500m.onnx"),
        pytest.param("scrfd_2.5g_bnkps.pth", "scrfd_2.5g_bnkps.onnx", marks=pytest.mark.long),
    ],
)
def test_the_default_bundle_finds_insightfaces_faces(checkpoint, published, out):
    assert "Verified against the source" in cli(WEIGHTS / checkpoint, "-o", out).stdout
    theirs = insightface(WEIGHTS / published, IMAGES)
    ours = [
        np.reshape(
            [[*face["box"], *np.ravel(face["keypoints"])] for face in image["detections"]], (-1, 14)
        )
        for image in cli_json("run", out, WIDER / "images")
    ]
    assert sum(map(len, theirs)) > 400
    assert share_found(theirs, ours) >= 0.99
    assert share_found(ours, theirs) >= 0.99


@pytest.mark.parametrize("flags", [[], ["--rank2"], ["--shape", "640"]])
@pytest.mark.long
def test_the_scrfd2onnx_file_works_in_insightface(flags, tmp_path):
    source = WEIGHTS / "scrfd_500m_bnkps.pth"
    (tmp_path / "config.py").write_text(torch.load(source, weights_only=True)["meta"]["config"])
    cli("scrfd2onnx", "config.py", source, "--output-file", "ours.onnx", *flags, cwd=tmp_path)
    ours, theirs = (
        insightface(model, IMAGES[::5])
        for model in (tmp_path / "ours.onnx", WEIGHTS / "det_500m.onnx")
    )
    assert share_found(theirs, ours) == share_found(ours, theirs) == 1


@pytest.mark.long
def test_eval_gives_the_ap_of_the_published_file(out):
    graphport.convert(
        WEIGHTS / "scrfd_500m_bnkps.pth", out, score_threshold=0.02, iou_threshold=0.45
    )
    metrics = cli_json(
        "eval", out, "--images", WIDER / "images", "--annotations", WIDER / "annotations.json"
    )
    assert (metrics["images"], metrics["objects"]) == (100, 960)
    # What pycocotools gives for insightface's detections with det_500m.onnx at these thresholds.
    assert metrics["AP50"] == pytest.approx(62.11, abs=0.05)
