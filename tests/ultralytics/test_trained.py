"""Trained models on real images. ``-rP`` prints the figures of the manual."""

import cv2
import numpy as np
import pytest

import graphport
from support import PHOTOS, SHARED, needs_shared
from support.coco import ANNOTATIONS, IMAGES, average_precision
from support.running import cli_json
from support.seeded import twins

pytestmark = needs_shared
WEIGHTS = SHARED / "data/weights"
TRAINED = [
    WEIGHTS / f"ultralytics/{name}-from-int8.pt" for name in ("yolov8n", "yolo11n", "yolo26n")
]


@pytest.mark.long
@pytest.mark.parametrize("path", TRAINED, ids=lambda path: path.stem)
def test_ultralytics_own_detections_and_ap(path, out):
    from ultralytics import YOLO

    predict, model = graphport.load(graphport.convert(path, out, score_threshold=0.001)), YOLO(path)
    theirs, places = {}, []
    for file in sorted(IMAGES.glob("*.jpg")):
        boxes = model.predict(cv2.imread(str(file)), conf=0.001, rect=False, verbose=False)[0].boxes
        theirs[file.name] = boxes.xyxy.numpy(), boxes.conf.numpy(), boxes.cls.int().numpy()
        places += twins(*theirs[file.name], predict(file), pixels=1).tolist()
    ours = cli_json("eval", out, "--images", IMAGES, "--annotations", ANNOTATIONS)["AP"]
    share, wanted = np.mean(np.array(places) >= 0), average_precision(theirs, model.names)
    print(f"{share:.2%} of {len(places)} detections, AP {ours:.2f} against {wanted:.2f}")
    assert share >= 0.99
    assert ours == pytest.approx(wanted, abs=0.1)


@pytest.mark.long
@pytest.mark.parametrize("path", TRAINED, ids=lambda path: path.stem)
def test_int8_keeps_the_default_budget(path, out):
    bundle = graphport.convert(path, out, precision="int8", images=IMAGES)
    print(bundle.manifest.budget)
    assert bundle.verified


def test_a_file_of_the_older_yolov5_repository(out):
    predict = graphport.load(graphport.convert(WEIGHTS / "yolov5/yolov5n.pt", out, size=320))
    assert [predict(photo).names[0] for photo in PHOTOS[:2]] == ["person", "cat"]


def test_a_classifier_that_dill_saved(out):
    predict = graphport.load(graphport.convert(WEIGHTS / "ultralytics/yolov8n-cls-weather.pt", out))
    heights = np.linspace(0, 1, 90)[:, None, None].repeat(120, 1)
    sunrise = (1 - heights) * (120, 60, 70) + heights * (0, 130, 255)
    sunrise[75:] = 10
    assert predict(sunrise.astype(np.uint8)).names[0] == "sunrise"
