"""Small ONNX files whose boxes are known, described by flags."""

import json

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import graphport
from support import PHOTOS
from support.running import cli, cli_json

HEIGHT, WIDTH = 64, 96
#: Red, green and blue, each in a box of its own. In BGR order.
IMAGE = np.zeros((2 * HEIGHT, 2 * WIDTH, 3), np.uint8)
IMAGE[:32, :32, 2], IMAGE[32:64, 96:128, 1], IMAGE[96:, 160:, 0] = 255, 240, 220
BOXES = [[0, 0, 32, 32], [96, 32, 128, 64], [160, 96, 192, 128]]
PREPROCESS = ("--preprocess", "mean=0", "std=255")


class Colours(nn.Module):
    """Each cell of 16 pixels is a box, and its classes are its colours."""

    def __init__(self, arrange):
        super().__init__()
        self.arrange, self.colours = arrange, nn.Conv2d(3, 3, 16, 16)
        self.colours.weight.data = torch.eye(3)[..., None, None].repeat(1, 1, 16, 16) * 8 / 256
        self.colours.bias.data.fill_(-5)

    def forward(self, images):
        logits = self.colours(images).flatten(2).transpose(1, 2)
        starts = torch.cartesian_prod(
            torch.arange(0.0, HEIGHT, 16), torch.arange(0.0, WIDTH, 16)
        ).flip(1)
        return self.arrange(torch.cat([starts, starts + 16], 1) + 0 * logits[..., :1], logits)


def centres(boxes):
    return torch.cat([(boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]], 2)


def listed(boxes, logits):
    scores, labels = logits.sigmoid().max(2, keepdim=True)
    return torch.cat([boxes, scores, labels.float()], 2)


def shares(boxes):
    return boxes / torch.tensor([WIDTH, HEIGHT] * 2)


def with_background(logits, first):
    parts = [logits, 0 * logits[..., :1] + 2.3]
    return torch.cat(parts[::-1] if first else parts, 2).softmax(2)


FILES = {
    "yolov8": lambda b, s: torch.cat([centres(b), s.sigmoid()], 2).transpose(1, 2),
    "yolov8, not transposed": lambda b, s: torch.cat([centres(b), s.sigmoid()], 2),
    "yolov5": lambda b, s: torch.cat([centres(b), s.sigmoid().amax(2, True), s.softmax(2)], 2),
    "yolov10": listed,
    "rt-detr": lambda b, s: listed(centres(shares(b)), s),
    "dets-labels": lambda b, s: (listed(b, s)[..., :5], s.argmax(2)),
    "boxes-scores": lambda b, s: (b, s.sigmoid()),
    "boxes-scores, background first": lambda b, s: (with_background(s, True), shares(b)),
    "boxes-scores, background last": lambda b, s: (b, with_background(s, False)),
}


def write(folder, arrange, opset=13, **metadata):
    path = folder / "model.onnx"
    example = torch.zeros(1, 3, HEIGHT, WIDTH)
    torch.onnx.export(Colours(arrange), example, path, dynamo=False, opset_version=opset)
    graph = onnx.load(path)
    onnx.helper.set_model_props(graph, metadata)
    onnx.save(graph, path)
    return path


def assert_finds_the_colours(out):
    found = graphport.load(out)(IMAGE).above(0.25)
    assert found.labels.tolist() == [0, 1, 2]
    np.testing.assert_allclose(found.boxes, BOXES, atol=0.01)


@pytest.mark.parametrize("name", FILES)
def test_each_layout(name, tmp_path, out):
    (tmp_path / "names.txt").write_text("red\ngreen\nblue\n")
    flags = ("--layout", name.split(",")[0], "--labels", tmp_path / "names.txt", *PREPROCESS)
    cli(write(tmp_path, FILES[name]), "--task", "detection", *flags, "-o", out)
    assert_finds_the_colours(out)
    assert graphport.Bundle(out).manifest.labels == ("red", "green", "blue")


def test_its_bundle_is_a_source_for_another_backend(tmp_path, out):
    described = {
        "layout": "dets-labels",
        "labels": list("rgb"),
        "preprocess": {"mean": 0, "std": 255},
    }
    first = graphport.convert(
        write(tmp_path, FILES["dets-labels"]), tmp_path / "first", **described
    )
    assert graphport.convert(first.path, out, backend="openvino", embed_preprocess=True).verified
    assert_finds_the_colours(out)


@pytest.mark.parametrize("softmax", [False, True])
def test_a_classifiers_scores_get_one_softmax(softmax, tmp_path, out):
    path = write(tmp_path, lambda b, s: s.amax(1).softmax(1) if softmax else s.amax(1))
    cli(path, "--task", "classification", *PREPROCESS, "-o", out)
    wanted = np.exp(np.array([255, 240, 220]) * 8 / 255)
    np.testing.assert_allclose(graphport.load(out)(IMAGE).scores, wanted / wanted.sum(), atol=1e-4)


@pytest.mark.parametrize("sigmoid", [False, True])
def test_a_binary_classifiers_score_gets_one_sigmoid(sigmoid, tmp_path, out):
    def arrange(boxes, logits):  # between 0 and 1 for every image
        logit = logits.amax(1) @ torch.tensor([[1 / 8], [0], [0]]) + 5 / 8
        return logit.sigmoid() if sigmoid else logit

    cli(write(tmp_path, arrange), "--task", "classification", *PREPROCESS, "-o", out)
    assert graphport.load(out)(IMAGE).scores == pytest.approx([1 / (1 + np.exp(-1))], abs=1e-4)


def test_a_segmenter(tmp_path, out):
    path = write(tmp_path, lambda b, s: s.transpose(1, 2).reshape(1, 3, 4, 6))
    cli(path, "--task", "segmentation", *PREPROCESS, "-o", out)
    assert graphport.load(out)(IMAGE).mask[[16, 48, 112], [16, 112, 176]].tolist() == [0, 1, 2]


ULTRALYTICS = {
    "stride": "16",
    "task": "detect",
    "imgsz": "[64, 96]",
    "names": "{0: 'r', 1: 'g', 2: 'b'}",
}


def test_metadata_describes_the_file_and_a_flag_takes_it_as_it_is(tmp_path, out):
    path = write(tmp_path, FILES["yolov8"], **ULTRALYTICS)
    cli(path, "-o", out)
    assert_finds_the_colours(out)
    assert graphport.convert(path, tmp_path / "plain", loader="onnx").manifest.task == "tensors"


def test_finished_detections_of_two_classes_that_the_metadata_does_not_mention(tmp_path, out):
    metadata = ULTRALYTICS | {"names": "{0: 'r', 1: 'g'}"}
    cli(write(tmp_path, lambda b, s: listed(b, s[..., :2]), **metadata), "-o", out)
    np.testing.assert_allclose(graphport.load(out)(IMAGE).boxes, BOXES[:2], atol=0.01)


@pytest.mark.parametrize(
    ("name", "metadata", "message"),
    [
        ("yolov8, not transposed", {}, "do not fit its metadata"),
        ("yolov10", {"task": "pose", "end2end": "True"}, "only for plain boxes"),
        ("yolov5", {}, r"do not fit its metadata.*\[B, 7, candidates\]"),
        ("yolov8", {"names": "{0: 'r', 1: 'g'}"}, "do not fit its metadata"),
        ("yolov8", {"task": "segment"}, "prototypes"),
        ("yolov8", {"names": "__import__('os').mkdir('ran')"}, "metadata of .* cannot be read"),
    ],
)
def test_metadata_that_does_not_fit(name, metadata, message, tmp_path, out, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(graphport.RequestError, match=message):
        graphport.convert(write(tmp_path, FILES[name], **ULTRALYTICS | metadata), out)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("arrange", "flags", "message"),
    [
        (FILES["yolov8"], ("--task", "detection", *PREPROCESS), "Give --layout"),
        (FILES["yolov8"], ("--layout", "yolov8"), "normalisation"),
        (FILES["yolov8"], ("--layout", "boxes-scores", *PREPROCESS), "two outputs"),
        (
            FILES["yolov8"],
            ("--layout", "yolov8", *PREPROCESS, "size=96x64"),
            "takes images of 64x96",
        ),
        (
            FILES["yolov8"],
            ("--layout", "yolov8", *PREPROCESS, "colour=BGR"),
            "colour cannot be used",
        ),
        (FILES["yolov8"], ("--layout", "yolov8", "--preprocess", "std=0.2"), "Multiply"),
        (FILES["yolov10"], ("--layout", "yolov10", *PREPROCESS), "how many classes"),
        (lambda b, s: (b, s), ("--layout", "boxes-scores", *PREPROCESS), "scores from 0 to 1"),
        (
            lambda b, s: (centres(b), s.sigmoid()),
            ("--layout", "boxes-scores", *PREPROCESS),
            "negative sides",
        ),
    ],
)
def test_a_wrong_description_is_refused(arrange, flags, message, tmp_path, out):
    assert message in cli(write(tmp_path, arrange), *flags, "-o", out, status=2).stderr


def test_finding_nothing_in_the_users_images_is_a_failure(tmp_path, out):
    path, flags = write(tmp_path, FILES["yolov8"]), ("--layout", "yolov8", "--images", PHOTOS[0])
    failed = cli(path, *flags, "--preprocess", "mean=127", "std=255", "-o", out, status=1)
    assert "finds nothing in 1 of your images" in failed.stderr
    assert not out.exists()
    cli(path, *flags, *PREPROCESS, "-o", out)


def write_pipeline(folder, *steps):
    tasks = [{"transforms": steps}, {}, {"component": "ResizeBBox", "params": {"score_thr": 0.3}}]
    (folder / "pipeline.json").write_text(json.dumps({"pipeline": {"tasks": tasks}}))


def test_a_pipeline_beside_the_file_describes_it(tmp_path, out):
    path = write(tmp_path, FILES["dets-labels"])
    normalise = {"type": "Normalize", "mean": [0] * 3, "std": [255] * 3, "to_rgb": True}
    write_pipeline(tmp_path, {"type": "Resize", "size": [WIDTH, HEIGHT]}, normalise)
    graphport.convert(path, out, labels=list("rgb"))
    assert_finds_the_colours(out)
    write_pipeline(tmp_path, {"type": "TenCrop"}, normalise)
    assert "TenCrop" in cli(path, "-o", out, status=2).stderr
    (tmp_path / "deploy.json").write_text(json.dumps({"models": [{"net": "another.onnx"}]}))
    assert cli_json("inspect", path)["task"] == "tensors"
