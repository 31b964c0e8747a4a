"""Runs in insightface's own environment: ONNX_FILE IMAGE... gives each image's faces as JSON."""

import contextlib
import json
import sys

import cv2
from insightface import model_zoo

with contextlib.redirect_stdout(sys.stderr):
    detector = model_zoo.get_model(sys.argv[1], providers=["CPUExecutionProvider"])
    detector.prepare(-1, input_size=(640, 640))
    found = [detector.detect(cv2.imread(path), input_size=(640, 640)) for path in sys.argv[2:]]
json.dump(
    [{"boxes": boxes.tolist(), "keypoints": points.tolist()} for boxes, points in found], sys.stdout
)
