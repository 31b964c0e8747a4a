"""Whole commands beside mmdeploy's torch2onnx and graphport's first release."""

import os
import shutil
import sys
from dataclasses import replace
from importlib.metadata import distributions, entry_points
from pathlib import Path
from statistics import median

from PIL import Image

from report import Row
from support import PHOTOS
from support.measuring import measure
from support.openmmlab import seeded_checkpoint, stock_config

TORCH2ONNX = Path(__file__).with_name("export_mmdeploy.py")
CONVERT = Path(sys.executable).with_name("convert")
#: With the width and height of an image that gives mmdeploy the model's usual input.
LARGE = {
    "Faster R-CNN R50-FPN": ("mmdet", "faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py", (640, 480)),
    "RetinaNet R50": ("mmdet", "retinanet/retinanet_r50_fpn_1x_coco.py", (640, 480)),
    "DeepLabV3+ R50": (
        "mmseg",
        "deeplabv3plus/deeplabv3plus_r50-d8_4xb2-40k_cityscapes-512x1024.py",
        (2048, 1024),
    ),
}


def convert(*words, release=None):
    if not release:
        return measure(CONVERT, *words)
    # The release's packages come first on the path, and it knows none of the later plugins.
    known = {
        point.name for each in distributions(path=[str(release)]) for point in each.entry_points
    }
    later = " ".join(entry_points(group="graphport").names - known)
    env = {"PYTHONPATH": str(release.resolve()), "GRAPHPORT_DISABLE_PLUGINS": later}
    return measure(sys.executable, "-m", "graphport", *words, env=os.environ | env)


def row(work, against, theirs, ours, goal, most_gigabytes=None):
    times = 1000 * theirs.seconds, 1000 * ours.seconds
    memory = theirs.memory / 1e9, ours.memory / 1e9
    return Row(work, against, times, (goal, goal), memory=memory, most_memory=most_gigabytes)


def small_model(mmdeploy, model, photo, scratch):
    cache, weights = scratch / "cache", f"{model}.pth"
    place = {"env": os.environ | {"GRAPHPORT_CACHE": str(cache), "GRAPHPORT_CACHE_MB": "2000"}}

    def one_round():
        shutil.rmtree(cache, ignore_errors=True)
        commands = [
            (mmdeploy, TORCH2ONNX, f"{model}.config.json", weights, photo, "theirs"),
            *[(CONVERT, weights, "-o", "ours")] * 2,
            (sys.executable, "-c", "import torch"),
            (CONVERT, "--help"),
        ]
        return [measure(*command, cwd=scratch, **place) for command in commands]

    one_round()  # for the disk's cache, and Python's bytecode
    theirs, first, again, torch_import, usage = medians(one_round() for _ in range(5))
    yield row("RTMDet-nano, verified", "`torch2onnx`", theirs, first, 1.5)
    yield row("The same again", "the first time", first, again, 5)
    yield row("`convert --help`", "`import torch`", torch_import, usage, 4)


def yolo(ultralytics, weights, scratch):
    shutil.copy(weights, scratch / "yolo.pt")
    place = {"cwd": scratch, "env": os.environ | {"YOLO_CONFIG_DIR": str(scratch)}}
    export = "from ultralytics import YOLO; YOLO('yolo.pt').export(format='onnx')"
    commands = [(ultralytics, "-c", export), (CONVERT, "yolo.pt", "-o", "ours")]
    # The first round is for the disk's cache, and Python's bytecode.
    _, *rounds = ([measure(*command, **place) for command in commands] for _ in range(6))
    yield row("YOLO11n, verified", "ultralytics' `export`", *medians(rounds), 1)


def medians(rounds):
    for runs in zip(*rounds, strict=True):
        yield replace(runs[0], seconds=median(run.seconds for run in runs))


def large_models(mmdeploy, scratch):
    for name, (codebase, config, sides) in LARGE.items():
        weights = seeded_checkpoint(scratch / "model.pth", codebase, config, stock_limits=True)
        Image.open(PHOTOS[0]).resize(sides).save(photo := scratch / "photo.jpg")
        source = stock_config(codebase, config), weights, photo
        theirs = measure(mmdeploy, TORCH2ONNX, *source, scratch / "theirs")
        ours = convert(weights, "-o", scratch / "ours")
        yield row(f"{name}, verified", "`torch2onnx`", theirs, ours, 1 / 3, most_gigabytes=4)
