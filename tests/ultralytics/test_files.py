"""What a checkpoint can hold: changed layers, old forms, and code."""

import os
import subprocess
import sys
from pathlib import Path

import cv2
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import graphport
from support import PHOTOS, yolos
from support.seeded import assert_same_detections

IMAGE = cv2.imread(str(PHOTOS[0]))


class Payload:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


class Attention(nn.Module):
    def forward(self, x):
        return x


def assert_converts(path, out):
    found, boxes = (
        graphport.load(graphport.convert(path, out))(IMAGE),
        yolos.predict(path, IMAGE).boxes,
    )
    assert_same_detections(boxes.xyxy, boxes.conf, boxes.cls, found)


def test_a_pruned_model_with_changed_settings_is_the_one_that_is_converted(tmp_path, out):
    model = yolos.seeded("yolov8n")
    first, second = model.model[0], model.model[1]
    first.conv.weight = nn.Parameter(first.conv.weight[:11])
    first.conv.out_channels = first.bn.num_features = second.conv.in_channels = 11
    for values in list(first.bn.state_dict(keep_vars=True).values())[:4]:
        values.data = values.data[:11]
    second.conv.weight = nn.Parameter(second.conv.weight[:, :11])
    second.act, second.bn.eps, model.model[2].m[0].add = nn.LeakyReLU(0.3), 0.2, False
    assert_converts(yolos.save(model, tmp_path / "pruned.pt"), out)


def test_a_fused_model_and_the_average_of_the_weights(tmp_path, out):
    average = yolos.seeded("yolov8n").fuse(verbose=False).half()
    assert_converts(yolos.save(yolos.seeded("yolov5n"), tmp_path / "last.pt", ema=average), out)


def in_a_layer(model, marker):
    model.model[3].scale = Payload(marker)


def as_a_layer(model, marker):
    model.model[3].act = Attention()


def in_the_yaml(model, marker):
    model.yaml["activation"] = f"__import__('os').mkdir({str(marker)!r}) or nn.SiLU()"


def named_in_the_yaml(model, marker):
    model.yaml["backbone"][0][2] = "check_requirements"


def as_a_hook(model, marker):
    prune.l1_unstructured(model.model[0].conv, "weight", 0.3)


def too_few_names(model, marker):
    del model.names[2]


def not_a_number(model, marker):
    model.model[2].cv1.conv.weight.data[0] = torch.nan


def layers_that_do_not_fit(model, marker):
    model.model[1] = model.model[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (in_a_layer, r"pickled code at model\.3\.scale \(posix\.mkdir\)"),
        (as_a_layer, r"Attention at model\.3\.act"),
        (in_the_yaml, "__import__"),
        (named_in_the_yaml, "check_requirements"),
        (as_a_hook, r"hook at model\.0\.conv(.|\n)*prune\.remove"),
        (too_few_names, "names 2 classes, and its network has 3"),
        (not_a_number, r"NaN.* model\.2\.cv1\.conv\.weight"),
        (layers_that_do_not_fit, "cannot run the network"),
    ],
)
def test_a_refusal_names_the_cause_and_nothing_runs(change, message, tmp_path, out):
    model, marker = yolos.seeded("yolov8n"), tmp_path / "ran"
    change(model, marker)
    path = yolos.save(model, tmp_path / "best.pt")
    with pytest.raises(graphport.RequestError, match=message):
        graphport.convert(path, out)
    assert not marker.exists()
    assert not out.exists()


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ("yolov8n", {"texts": "cat"}, "fixed classes"),
        ("yolov8n", {"nms_free": True}, "no one-to-one head"),
        ("yolo26n", {"nms_free": True, "iou_threshold": 0.5}, "has no NMS"),
    ],
)
def test_an_option_that_cannot_be_honoured(config, options, message, tmp_path, out):
    with pytest.raises(graphport.RequestError, match=message):
        graphport.convert(yolos.checkpoint(config, tmp_path), out, **options)


def test_a_head_that_decodes_in_another_way_fails_verification(tmp_path, out):
    model = yolos.seeded("yolov8n")
    model.model[-1].dfl.conv.weight.data *= 1.05
    with pytest.raises(graphport.VerificationError, match="boxes"):
        graphport.convert(yolos.save(model, tmp_path / "best.pt"), out)


WATCHED = """
import os, sys
def watch(event, arguments):
    installs = event == "subprocess.Popen" and "pip" in str(arguments[:2])
    if installs or event in ("socket.getaddrinfo", "socket.connect"):
        os._exit(9)
sys.addaudithook(watch)
import cv2, graphport, numpy, torch
from PIL import Image
def state():
    threads = torch.get_num_threads(), cv2.getNumThreads()
    names = {name for name in os.environ if name.startswith(("YOLO", "OMP", "NUMEXPR"))}
    return torch.save, Image.open, threads, names, numpy.get_printoptions()
before = state()
assert graphport.convert(sys.argv[1], "out").verified
assert state() == before and "ultralytics" not in sys.modules
"""


def test_code_beside_the_network_is_left_alone_and_ultralytics_leaves_no_trace(tmp_path):
    model, marker, home = yolos.seeded("yolov8n"), tmp_path / "ran", tmp_path / "home"
    model.criterion = Payload(marker)
    path = yolos.save(model, tmp_path / "best.pt", train_results=Payload(marker))
    home.mkdir()
    env = {k: v for k, v in os.environ.items() if not k.startswith(("PYTEST", "XDG", "OMP"))}
    subprocess.run([sys.executable, "-c", WATCHED, path], env=env | {"HOME": str(home)}, check=True)
    assert {each.name for each in Path().iterdir()} == {"best.pt", "home", "out"}
    assert not list(home.rglob("*ltralytics*"))
