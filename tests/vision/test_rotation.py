"""The overlap of rotated boxes, beside OpenCV's."""

import cv2
import numpy as np
import pytest
from hypothesis import given, strategies as st

from graphport_vision._detection.boxes import rotated_iou


def test_overlaps_are_those_of_opencv():
    random = np.random.default_rng(0)
    boxes = random.uniform([0, 0, 5, 5, -4], [60, 60, 80, 80, 4], (40, 5))
    rectangles = [((x, y), (w, h), np.degrees(angle)) for x, y, w, h, angle in boxes]
    outlines = list(map(cv2.boxPoints, rectangles))
    shared = np.array([[cv2.intersectConvexConvex(a, b)[0] for b in outlines] for a in outlines])
    areas = boxes[:, 2] * boxes[:, 3]
    wanted, others = shared / (areas[:, None] + areas - shared), ~np.eye(40, dtype=bool)
    assert 0.1 < (wanted > 0.1).mean() < 0.9
    found = rotated_iou(boxes[:, None], boxes)
    np.testing.assert_allclose(found[others], wanted[others], atol=1e-4)


@given(st.floats(1, 500), st.floats(1, 500), st.floats(-4, 4), st.integers(0, 3))
def test_every_form_of_a_box_is_that_box(width, height, angle, quarters):
    sides = (height, width) if quarters % 2 else (width, height)
    box, turned = np.array(
        [[9, 7, width, height, angle], [9, 7, *sides, angle + quarters * np.pi / 2]]
    )
    assert rotated_iou(box, turned) == pytest.approx(1, abs=1e-4)
