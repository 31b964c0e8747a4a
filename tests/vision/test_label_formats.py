"""Labels as people have them. test_eval.py holds COCO's figures to pycocotools."""

import shutil
from itertools import cycle

import numpy as np
import pytest
from PIL import Image, ImageOps

import graphport
from support import PHOTOS, graphs, labelling
from support.running import cli, cli_json, forge


@pytest.fixture(scope="module")
def data(detector, tmp_path_factory):
    """The images, their boxes, and the figures from COCO's form of those."""
    root = tmp_path_factory.mktemp("data")
    images = labelling.photos(root / "images/val", 6)
    found = labelling.boxes_of(detector, images)
    found[max(found)] = (150, 110), []  # what is found there is wrong
    flags = "--images", images, "--annotations", labelling.coco(found, root / "coco.json")
    wanted = cli_json("eval", detector.path, *flags)
    assert 1 < wanted["AP"] < wanted["AP50"] < 99
    return images, found, pytest.approx(wanted)


def evaluate(bundle, images, labels, *more, **how):
    return cli("eval", bundle.path, "--images", images, "--annotations", labels, *more, **how)


@pytest.mark.parametrize("kind", labelling.FORMATS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_same_boxes_give_the_same_figures(kind, encoding, detector, data, tmp_path):
    images, found, wanted = data
    for path in labelling.FORMATS[kind](found, tmp_path).iterdir():
        path.write_text(f"{path.read_text()}\n\n", encoding, newline="\r\n")
    assert cli_json("eval", detector.path, "--images", images, "--annotations", tmp_path) == wanted


@pytest.mark.parametrize(
    "text",
    [
        "val: images/val\nnames: [no, face]",
        "path: /elsewhere\nval: [images/val]\nnames:\n  1: Face\n  0: hand\ndownload: rm x",
        "val: ../images/val\nnc: 2\nnames: ['0', face]",
    ],
)
def test_a_data_yaml_names_the_images_and_the_classes(text, detector, data, tmp_path):
    images = shutil.copytree(data[0], tmp_path / "images/val")
    labels = labelling.yolo_as_class_1(data[1], tmp_path / "labels/val")
    (tmp_path / "data.yaml").write_text(text)
    assert cli_json("eval", detector.path, "--annotations", tmp_path / "data.yaml") == data[2]
    assert cli_json("eval", detector.path, "--images", images, "--annotations", labels) == data[2]


def test_keypoints_are_no_outline(detector, data, tmp_path):
    for path in (labels := labelling.FORMATS["yolo"](data[1], tmp_path / "labels")).iterdir():
        path.write_text(path.read_text().replace("\n", " .1 .1 .9 .9\n"))
    (tmp_path / "faces.yml").write_text("names: [face]\nkpt_shape: [2, 2]")
    assert cli_json("eval", detector.path, "--images", data[0], "--annotations", labels) == data[2]


def test_labels_beside_their_images(detector, data, tmp_path):
    both = labelling.yolo_as_class_1(data[1], shutil.copytree(data[0], tmp_path / "both"))
    (both / "classes.txt").write_text("hand\nface\n")
    assert cli_json("eval", detector.path, "--images", both, "--annotations", both) == data[2]


@pytest.mark.parametrize(
    ("kind", "old", "new", "said"),
    [
        ("yolo", "\n0 ", "\n0 70 50 20 20\n0 ", "0.txt, line 2: this object lies outside"),
        ("yolo", "\n0 ", "\n0 .5 .5 .1\n0 ", "0.txt, line 2: this is not a box"),
        ("yolo", "\n0 ", "\n0 .5 .5 .1 .1 .9\n0 ", "0.txt, line 2: this is not a box"),
        ("yolo", "\n0 ", "\n0 .5 nan .1 .1\n0 ", "0.txt, line 2: a number is missing or wrong"),
        ("yolo", "\n0 ", "\n1 ", "0.txt, line 2: 1 is none of the 1 class numbers"),
        ("voc", "<xmax>", "<xmax>900", "0.xml, line 4: this object lies outside"),
        ("voc", "<xmax>", "<xmax>a", "0.xml, line 4: a number is missing or wrong"),
        ("voc", "</annotation>", "", "0.xml is not a Pascal VOC file"),
        ("voc", "<width>150", "<width>300", "says 110x300"),
        (
            "labelme",
            "[\n          ",
            "[\n          900",
            "0.json, line 4: this object lies outside",
        ),
        ("labelme", "shapes", "forms", "0.json is not a labelme file"),
    ],
)
def test_a_bad_file_is_named(kind, old, new, said, detector, data, tmp_path):
    path = min(labelling.FORMATS[kind](data[1], tmp_path).iterdir())
    path.write_text(path.read_text().replace(old, new, 1))
    assert said in " ".join(evaluate(detector, data[0], tmp_path, status=2).stderr.split())


def test_a_file_that_fits_no_image_is_named(detector, data, tmp_path):
    (tmp_path / "stray.txt").write_text("0 .5 .5 .1 .1")
    assert "stray.txt" in evaluate(detector, data[0], tmp_path, status=2).stderr
    labelling.FORMATS["yolo"](data[1], tmp_path)
    assert "stray.txt" in evaluate(detector, data[0], tmp_path).stderr
    labelling.FORMATS["voc"](data[1], tmp_path)
    assert "several formats" in evaluate(detector, data[0], tmp_path, status=2).stderr


def test_the_budget_takes_them_too(detector, data, tmp_path):
    options = {"precision": "fp16", "images": data[0], "max_drop": 50}
    labels = (
        labelling.coco(data[1], tmp_path / "a.json"),
        labelling.FORMATS["voc"](data[1], tmp_path / "b"),
    )
    made = (graphport.convert(detector.path, f"{p}-out", annotations=p, **options) for p in labels)
    first, second = (bundle.manifest.budget.measurements[-1] for bundle in made)
    assert (second.basis, second.before, second.inputs) == ("labels", first.before, 6)


def test_a_folder_for_each_class(tmp_path, out):
    body = "y = ReduceMean <axes=[2, 3], keepdims=0> (x)"
    text = f"g (float[1, 3, 8, 8] x) => (float[1, 3] y) {{ {body} }}"
    options = {"preprocess": ["mean=0", "std=255"], "labels": ["red", "green", "sky blue"]}
    source = graphs.write(tmp_path / "net.onnx", text)
    bundle = graphport.convert(source, out, task="classification", **options)
    root = tmp_path / "val"  # the cat and the coffee are red, and the rocket is blue
    for photo, name in zip(PHOTOS[1:], ("Red", "green/deeper", "sky_blue"), strict=True):
        (root / name).mkdir(parents=True)
        shutil.copy(photo, root / name / "same.jpg")
    found = cli_json("eval", out, "--images", root, "--annotations", root)
    assert found == pytest.approx({"top1": 200 / 3, "top5": 100, "images": 3})
    (root / "green").rename(root / "pink")
    assert "'pink' is not one" in evaluate(bundle, root, root, status=2).stderr


@pytest.mark.parametrize(
    ("floors", "status", "said"),
    [
        (["ap=1", "images=6"], 0, ""),
        (["AP=1", "AP50=99.5"], 1, "below 99.5"),
        (["mAP=1"], 2, "Name one of: AP50, AP"),
        (["AP=1 --at-most AP50=1"], 1, "above 1"),
        (["AP=nan"], 2, "AP=30"),
        (["30"], 2, "AP=30"),
    ],
)
def test_the_gate(floors, status, said, detector, data):
    flags = [word for floor in floors for word in ("--at-least", *floor.split())]
    done = evaluate(detector, data[0], data[0].parents[1] / "coco.json", *flags, status=status)
    assert said in done.stderr
    assert status == 2 or "AP75" in done.stdout


@pytest.mark.parametrize("kind", ["yolo", "labelme"])
def test_labels_of_upright_photos_for_a_model_that_ignores_exif(kind, own_detector, data, tmp_path):
    _, found, wanted = data
    forge(own_detector, lambda m: m["description"]["preprocess"].update(exif_orientation=False))
    (tmp_path / "images").mkdir()
    upright = {}
    for orientation, (path, (size, boxes)) in zip(cycle([6, 3, 8, 5, 7, 2]), found.items()):
        exif = Image.Exif()
        exif[0x0112] = orientation
        Image.open(path).save(tmp_path / "images" / path.name, exif=exif)
        # Pillow turns a picture of each pixel's place, which shows how it moves a point.
        places = Image.fromarray(
            np.dstack([*np.mgrid[: size[1], : size[0]][::-1]] * 2).astype("u1")
        )
        places.getexif()[0x0112] = orientation
        turned = np.asarray(ImageOps.exif_transpose(places), float)[..., :2] + 0.5
        axes = np.array([turned[0, 1] - turned[0, 0], turned[1, 0] - turned[0, 0]])
        corners = (np.reshape(boxes, (-1, 2, 2)) - turned[0, 0]) @ axes.T + 0.5
        upright[path] = turned.shape[1::-1], np.sort(corners, 1).reshape(-1, 4).tolist()
    flags = "--images", tmp_path / "images", "--annotations", tmp_path / "labels"
    labelling.FORMATS[kind](upright, tmp_path / "labels")
    assert cli_json("eval", own_detector, *flags) == wanted
