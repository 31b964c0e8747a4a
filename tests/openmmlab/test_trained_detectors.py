"""One form of each trained detector. `nox -s trained` has all, each with its AP."""

from openmmlab.trained import RTMDET, YOLOV5, assert_same_ap, convert_and_compare
from support import needs_shared

pytestmark = needs_shared


def test_rtmdet_has_mmdets_detections_and_ap(out):
    assert_same_ap(RTMDET, convert_and_compare(RTMDET, out, batch="dynamic"))


def test_yolov5_has_mmyolos_detections(out):
    convert_and_compare(YOLOV5, out)
