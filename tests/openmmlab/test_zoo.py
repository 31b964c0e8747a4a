"""Rows of the support table whose heads no other test has. `nox -s zoo` runs all of it."""

import pytest

from openmmlab import zoo
from support import ROOT


@pytest.mark.parametrize(
    "key",
    [
        "mmdet/yolo/yolov3_mobilenetv2_8xb24-320-300e_coco.py",
        "mmyolo/yolov8/yolov8_n_syncbn_fast_8xb16-500e_coco.py",
    ],
)
def test_a_row_passes_with_a_free_batch_and_size(key, tmp_path):
    assert ".." in zoo.check(zoo.ROWS[key], tmp_path)


def test_the_page_owns_up_to_rows_that_failed_or_were_not_run():
    atss, fcos, *_ = zoo.ROWS
    page = zoo.support_page({atss: {"size": "128..256"}, fcos: {"cause": "It broke."}})
    assert "Of the 2 models that were run, 1 pass" in page
    assert "- FCOS (mmdet): It broke." in page
    assert "| FoveaBox | `fovea_r50_fpn_4xb4-1x_coco` | not run |" in page


def test_the_manual_lists_every_row():
    page = (ROOT / "docs/support.md").read_text(encoding="utf-8")
    assert [key for key in zoo.ROWS if f"`{key.split('/')[-1][:-3]}`" not in page] == []
