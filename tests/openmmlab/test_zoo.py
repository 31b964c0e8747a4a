"""Rows of the support table whose heads no other test has. `nox -s zoo` runs all of it."""

import pytest

from openmmlab import zoo
from support import ROOT


@pytest.mark.parametrize(
    "key",
    [
        pytest.param(
            "mmdet/yolo/yolov3_mobilenetv2_8xb24-320-300e_coco.py", marks=pytest.mark.long
        ),
        "mmyolo/yolov8/yolov8_n_syncbn_fast_8xb16-500e_coco.py",
    ],
)
def test_a_row_passes_with_a_free_batch_and_size(key, tmp_path):
    assert ".." in zoo.check(zoo.ROWS[key], tmp_path).manifest.description["size"]


def test_the_page_owns_up_to_rows_that_failed_or_were_not_run():
    atss, fcos, *_ = zoo.ROWS
    passed = {"size": "dynamic", "usual": [8, 9], "seconds": 7, "gigabytes": 1.5}
    stock = {atss: passed | {"onnxruntime": "yes"}, fcos: {"onnxruntime": "It broke."}}
    small = {atss: {"batch": "dynamic", "onnxruntime": "yes", "tensorrt": "Too big."}}
    page = zoo.support_page(zoo.ROWS, stock, small)
    assert f"1 of {len(zoo.ROWS)} models are verified in ONNX Runtime, and 115 are not run" in page
    assert "| verified | dynamic (8x9) | 7 s | 1.5 GB | verified | not run | **no** |" in page
    assert "- FCOS (mmdet): It broke." in page
    assert "| FoveaBox | `fovea_r50_fpn_4xb4-1x_coco` | not run |  |  |  | not run |" in page


def test_the_manual_lists_every_row():
    page = (ROOT / "docs/reference/support.md").read_text(encoding="utf-8")
    assert [key for key in zoo.ROWS if f"`{key.split('/')[-1][:-3]}`" not in page] == []
