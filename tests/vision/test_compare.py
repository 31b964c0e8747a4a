import base64
import io
import re

import numpy as np
import pytest
import torch
from PIL import Image

import graphport
from openmmlab.tiny import ALL_MODELS
from support import PHOTOS, labelling, reduced
from support.running import cli, cli_json, forge

MEANS = """g (float[1, 3, 8, 8] x) => (float[1, 3] y) {
    means = ReduceMean <axes=[2, 3], keepdims=0> (x)
    y = Mul (means, w)
}"""
NAMES = ["<script>red", "green", "blue"]


def classifier(out, gains, labels=NAMES):
    source = reduced.write(out.with_suffix(".onnx"), MEANS, w=np.float32(gains))
    options = {"task": "classification", "preprocess": ["mean=0", "std=255"], "labels": labels}
    return graphport.convert(source, out, **options).path


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    """100 plain images. The second model takes the two greyest of the blue ones for red."""
    root = tmp_path_factory.mktemp("colours")
    for n in range(100):
        (folder := root / "val" / NAMES[label := 2 - n % 3]).mkdir(parents=True, exist_ok=True)
        colour = np.where(np.arange(3) == label, 200, 190 if n in (0, 3) else 50)
        Image.new("RGB", (12, 9), tuple(colour)).save(folder / f"{n}.png")
    flags = "--images", root / "val", "--annotations", root / "val"
    return classifier(root / "old", [1, 1, 1]), classifier(root / "new", [1.2, 1, 1]), flags


def test_a_model_that_is_two_points_worse_fails(colours, tmp_path):
    old, new, flags = colours
    found = cli_json("compare", old, new, *flags, cwd=tmp_path, status=1)
    assert (found["passed"], found["old"]["score"], found["drop"]) == (False, 100, 2)
    assert -1 < found["interval"][0] < 2 < found["interval"][1] < 6
    drops = {each["name"]: each["drop"] for each in found["classes"]}
    assert drops == pytest.approx({"blue": 200 / 34, "green": 0, NAMES[0]: 0}, abs=1e-3)
    assert [each["input"][-6:] for each in found["most_different"]] == ["/0.png", "/3.png"]

    page = (tmp_path / "comparison.html").read_text()
    assert "<script" not in page
    assert "&lt;script&gt;red" in page
    pictures = map(base64.b64decode, re.findall(r'base64,(.*?)"', page))
    assert [Image.open(io.BytesIO(each)).size for each in pictures] == [(12, 9)] * 4

    assert "worse by 2.00" in cli("compare", old, new, *flags, "--max-drop", 2, cwd=tmp_path).stdout
    assert "better by 2.00" in cli("compare", new, old, *flags, cwd=tmp_path).stdout


def test_detectors_with_labels_and_without(detector, tmp_path):
    images = labelling.photos(tmp_path / "images", 12)
    labels = labelling.FORMATS["voc"](labelling.boxes_of(detector, images), tmp_path / "labels")
    old, flags = detector.path, ["--images", images, "--annotations", labels]
    new = graphport.convert(old, tmp_path / "new", size=64).path
    scores = [cli_json("eval", each, *flags)["AP50"] for each in (old, new)]
    found = cli_json("compare", old, new, *flags, cwd=tmp_path, status=1)
    assert [found[side]["score"] for side in ("old", "new")] == pytest.approx(scores, abs=0.01)
    assert found["classes"][0]["drop"] == found["drop"]
    assert found["old"]["megabytes"] == pytest.approx(detector.model.stat().st_size / 1e6, abs=0.01)
    assert cli_json("compare", old, new, *flags[:2], cwd=tmp_path, status=1)["agreement"] < 90
    for given in (flags, flags[:2]):
        same = cli_json("compare", old, old, *given, cwd=tmp_path)
        assert (same["drop"], same["interval"], same["most_different"]) == (0, [0, 0], [])
    assert same["agreement"] == 100


def test_without_labels_each_changed_answer_counts(colours, tmp_path):
    old, new, flags = colours
    found = cli_json("compare", old, new, *flags[:2], "--max-drop", 0, cwd=tmp_path, status=1)
    assert [each["input"][-6:] for each in found["most_different"]] == ["/0.png", "/3.png"]


def test_keypoints_that_have_moved_fail_though_the_boxes_are_the_same(checkpoint, tmp_path):
    saved = torch.load(checkpoint, weights_only=False)
    for name, values in saved["state_dict"].items():
        if "kps" in name and name.endswith("bias"):
            values += 3
    torch.save(saved, tmp_path / "moved.pth")
    old, new = (
        graphport.convert(p, tmp_path / p.stem, size=96).path
        for p in (checkpoint, tmp_path / "moved.pth")
    )
    found = cli_json("compare", old, new, "--images", PHOTOS[0].parent, cwd=tmp_path, status=1)
    assert found["drop"] == 0
    assert "keypoints differ" in found["verdict"]


@pytest.mark.long
@pytest.mark.parametrize(
    "name", ["rtmdet-ins", "fcn", "heatmap", "yolox-pose", "edsr", "dbnet", "rotated-retinanet"]
)
def test_a_model_of_each_task_passes_against_itself(name, tmp_path, out):
    graphport.convert(ALL_MODELS[name].save(tmp_path), out, **ALL_MODELS[name].options)
    (images := tmp_path / "images").mkdir()
    for photo in PHOTOS:
        Image.open(photo).resize((400, 300)).save(images / photo.name)
    found = cli_json("compare", out, out, "--images", images, cwd=tmp_path)
    assert found["drop"] == pytest.approx(0, abs=0.01)
    assert [each["gap"] for each in found["beyond_metric"]] == [0] * (name == "rtmdet-ins")


def test_plain_graphs_are_compared_on_arrays(tmp_path):
    old = graphport.convert(reduced.chain(tmp_path / "a.onnx"), tmp_path / "old").path
    arrays = reduced.arrays(tmp_path / "arrays", x=(1, 8, 12, 12))
    new = graphport.convert(old, tmp_path / "new", precision="int8", images=arrays).path
    assert 99 < cli_json("compare", old, new, "--images", arrays, cwd=tmp_path)["agreement"] < 100


@pytest.mark.parametrize(
    ("labels", "said"),
    [
        (["cyan", *NAMES[1:]], "new has 'cyan'"),
        ([NAMES[0], "blue", "green"], "class 1 is 'green' in one, and 'blue' in the other"),
    ],
)
def test_other_classes_are_refused(labels, said, colours, tmp_path):
    new = classifier(tmp_path / "new", [1, 1, 1], labels)
    done = cli("compare", colours[0], new, *colours[2], cwd=tmp_path, status=2)
    assert said in " ".join(done.stderr.split())


def test_bad_requests(colours, detector, tmp_path):
    old, new, flags = colours
    assert "one task" in cli("compare", old, detector.path, *flags, cwd=tmp_path, status=2).stderr
    assert "--images" in cli("compare", old, new, cwd=tmp_path, status=2).stderr
    (tmp_path / "comparison.html").write_text("mine")
    assert "--page" in cli("compare", old, old, *flags, cwd=tmp_path, status=2).stderr
    assert (tmp_path / "comparison.html").read_text() == "mine"


def test_models_that_turn_a_photo_differently_are_refused(detector, own_detector, tmp_path):
    forge(own_detector, lambda m: m["description"]["preprocess"].update(exif_orientation=False))
    exif, images = Image.Exif(), labelling.photos(tmp_path / "images", 2)
    command = "compare", detector.path, own_detector, "--images", images
    cli(*command, cwd=tmp_path)
    exif[0x0112] = 3
    Image.open(PHOTOS[0]).save(images / "turned.jpg", exif=exif)
    assert "turned.jpg in different ways" in cli(*command, cwd=tmp_path, status=2).stderr
