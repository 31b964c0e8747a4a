"""One side of a comparison, in its own environment: KIND MODEL IMAGE...

It answers each line of standard input with a line of JSON: for an image's number the milliseconds
that it took, and for "detect" each image's rows of x1, y1, x2, y2, score and, if it has
several classes, the label.
"""

import ctypes
import json
import os
import re
import sys
import time
from pathlib import Path

import cv2
import numpy as np


def session(model):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def padded(image, side, step=0, centred=False):
    """With its scale, and the place of its corner."""
    scale = side / max(image.shape[:2])
    resized = cv2.resize(image, [int(length * scale + 0.5) for length in image.shape[1::-1]])
    rows, columns = (-length % (step or side) for length in resized.shape[:2])
    top, left = rows // 2 * centred, columns // 2 * centred
    margins = top, rows - top, left, columns - left
    return (
        cv2.copyMakeBorder(resized, *margins, cv2.BORDER_CONSTANT, value=[114] * 3),
        scale,
        (left, top),
    )


def graphport(model):
    from graphport import load

    predictor = load(model, threads=1)

    def detect(image):
        found = predictor(image)
        return np.column_stack([found.boxes, found.scores])

    return detect


def native(folder):
    """The delivered library, with a thread for each core that it may use."""
    library, handle = ctypes.CDLL(f"{folder}/libmodel.so"), ctypes.c_void_p()
    assert not library.model_open(ctypes.byref(handle), len(os.sched_getaffinity(0)))
    sizes = dict(re.findall(r"#define MODEL_(\w+) (\d+)", Path(folder, "model.h").read_text()))
    shape = int(sizes["MAX_DETECTIONS"]), 6 + 2 * int(sizes.get("KEYPOINTS", 0))
    rows, count = np.zeros(shape, np.float32), ctypes.c_int()

    def detect(image):
        pixels = image.ctypes, *image.shape[1::-1], ctypes.c_size_t(image.strides[0])
        assert not library.model_detect(
            handle, *pixels, rows.ctypes, len(rows), ctypes.byref(count)
        )
        return np.column_stack([rows[: count.value, :5], rows[: count.value, 5].view(np.int32)])

    return detect


def insightface(model):
    from insightface.model_zoo.scrfd import SCRFD

    detector = SCRFD(model_file=model, session=session(model))
    return lambda image: detector.detect(image, input_size=(640, 640))[0]


def mmdeploy(model):
    network = session(model)
    mean, std = np.float32([[103.53, 116.28, 123.675], [57.375, 57.12, 58.395]])[..., None, None]

    def detect(image):
        pixels, scale, _ = padded(image, 320)
        planes = pixels.transpose(2, 0, 1).astype(np.float32, order="C")
        rows = network.run(["dets"], {"input": ((planes - mean) / std)[None]})[0][0]
        return rows[rows[:, 4] > 0.05] / [scale, scale, scale, scale, 1]

    return detect


def exported(model):
    """The network of an ONNX or OpenVINO file."""
    if model.endswith(".onnx"):
        network = session(model)
        return lambda blob: network.run(None, {"images": blob})[0]
    sys.modules["openvino_telemetry"] = None
    import openvino

    settings = {"INFERENCE_NUM_THREADS": 1, "PERFORMANCE_HINT": "LATENCY"}
    request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()
    return lambda blob: request.infer(blob, share_inputs=True, share_outputs=True)[0]


def ultralytics(model):
    network = exported(model)

    def detect(image):
        pixels, scale, corner = padded(image, 640, 32 * ("dynamic" in model), centred=True)
        columns = network(cv2.dnn.blobFromImage(pixels, 1 / 255, swapRB=True))[0]
        rows = columns[:, columns[4:].max(0) > 0.25].T
        boxes = np.hstack([rows[:, :2] - rows[:, 2:4] / 2 - corner, rows[:, 2:4]]) / scale
        scores, labels = rows[:, 4:].max(1), rows[:, 4:].argmax(1)
        kept = list(cv2.dnn.NMSBoxesBatched(boxes, scores, labels, 0.25, 0.7)) if len(rows) else []
        return np.column_stack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:], scores, labels])[kept]

    return detect


def main(kind, model, *paths):
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    cv2.setNumThreads(1)
    kinds = (graphport, native, insightface, mmdeploy, ultralytics)
    detect = {each.__name__: each for each in kinds}[kind](model)
    images = [cv2.imread(path) for path in paths]

    def timed(image):
        detect(image)  # the other side has just had the processor's caches
        start = time.perf_counter()
        detect(image)
        return 1000 * (time.perf_counter() - start)

    for line in sys.stdin:
        if line.strip() == "detect":
            answer = [detect(image).tolist() for image in images]
        else:
            answer = timed(images[int(line)])
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
