"""Trained detectors on real images. ``-rP`` prints the figures of the manual."""

import pytest

import graphport
from support import SHARED, needs_shared
from support.coco import ANNOTATIONS, IMAGES
from support.running import cli_json

pytestmark = [needs_shared, pytest.mark.long]
FACES = SHARED / "data/images/widerface_val"
MODELS = {
    "scrfd/det_500m.onnx": (FACES / "images", FACES / "annotations.json", "AP50"),
    "rtmdet/rtmdet_nano_person.pth": (IMAGES, ANNOTATIONS, "AP"),
    "ultralytics/yolo11n-from-int8.pt": (IMAGES, ANNOTATIONS, "AP"),
}


@pytest.mark.parametrize("name", MODELS)
def test_each_precision_scores_as_onnx_runtime_does(name, tmp_path):
    images, annotations, metric = MODELS[name]

    def score(source, backend, precision):
        out = tmp_path / f"{backend}-{precision}"
        assert graphport.convert(source, out, backend=backend, precision=precision).verified
        return cli_json("eval", out, "--images", images, "--annotations", annotations)[metric]

    wanted = score(SHARED / "data/weights" / name, "onnxruntime", "fp32")
    fp32, fp16 = (score(tmp_path / "onnxruntime-fp32", "ncnn", each) for each in ("fp32", "fp16"))
    print(f"{metric} {wanted:.2f} in ONNX Runtime; in ncnn {fp32:.2f}, and {fp16:.2f} in FP16")
    assert fp32 == pytest.approx(wanted, abs=0.05)
    assert fp16 == pytest.approx(wanted, abs=0.25)
