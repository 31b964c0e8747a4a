"""The library that `tune --backend native` delivers, beside the other tools."""

import json
import os
import shutil
import subprocess
import sys

import conversions
import graphport
from racing import HERE, PEOPLE, WEIGHTS, average_precision, choice_of, halves, race
from report import ONE_THREAD, Row

#: Of ultralytics, with their arguments. A dynamic one pads only to the stride, as ours may.
EXPORTS = {
    "ONNX": {"format": "onnx"},
    "OpenVINO": {"format": "openvino"},
    "dynamic OpenVINO": {"format": "openvino", "dynamic": True},
    "OpenVINO INT8": {"format": "openvino", "quantize": 8},
    "dynamic OpenVINO INT8": {"format": "openvino", "quantize": 8, "dynamic": True},
}


def detector(name, source, peer, data, goals, scratch):
    yield from _rows(name, source, {peer[1]: peer}, data, goals, scratch, 1)


def yolo(name, python, scratch):
    weights = shutil.copy(WEIGHTS / f"ultralytics/{name.lower()}-from-int8.pt", scratch / "yolo.pt")
    (images := scratch / "images").mkdir()
    for path in halves(PEOPLE[0], scratch)[0].read_text().splitlines():
        shutil.copy(path, images)
    data = {"train": str(images), "val": str(images), "nc": 80}
    (scratch / "data.yaml").write_text(json.dumps(data))
    env, peers = {**os.environ, "YOLO_CONFIG_DIR": str(scratch)}, {}
    for title, arguments in EXPORTS.items():
        (folder := scratch / title).mkdir()
        arguments = (
            arguments | {"data": str(scratch / "data.yaml")} if "INT8" in title else arguments
        )
        words = shutil.copy(weights, folder), json.dumps(arguments)
        subprocess.run([python, HERE / "export_ultralytics.py", *words], env=env, check=True)
        (file,) = folder.rglob("*.onnx" if title == "ONNX" else "*.xml")
        peers[f"ultralytics' {title}"] = python, "ultralytics", file
    yield from _rows(name, weights, peers, PEOPLE, (1.5, 1.2), scratch, 80)


def _rows(name, source, peers, data, goals, scratch, classes):
    """Against the fastest peer that is within a point of the first one's AP."""
    (listing, unseen), bundle = halves(data[0], scratch), scratch / "tuned"
    flags = ("--backend", "native", "--threads", 1, "--images", listing, "-o", bundle)
    conversions.convert("tune", source, "--pad-to-stride", *flags)
    ours = sys.executable, "native", bundle / "native"
    (two, one, *times), found = race([ours, ours, *peers.values()], unseen, threads=[2])
    _, own, *scores = (average_precision(each, unseen, data[1], classes) for each in found)
    print(*(measured := list(zip(times, scores, peers, strict=True))), sep="\n")
    time, score, against = min(each for each in measured if each[1] >= scores[0] - 1)
    tuned = choice_of(graphport.Bundle(bundle).manifest.tuning)
    yield Row(f"{name}, native", against, (time, one), goals, (score, own), tuned)
    yield Row(f"{name}, native, two threads", ONE_THREAD, (one, two), (1.6, 1.6))
