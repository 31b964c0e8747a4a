import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import graphport
from support import PHOTOS
from support.running import cli, cli_json

FOLDER = PHOTOS[0].parent


def xywh(box):
    return [box[0], box[1], box[2] - box[0], box[3] - box[1]]


@pytest.fixture
def labelled(detector):
    """Annotations made from the model's own larger boxes, moved a little; and its detections."""
    random = np.random.default_rng(0)
    data = {"info": {}, "images": [], "annotations": [], "categories": [{"id": 7, "name": "Face"}]}
    detections = []
    for number, (path, found) in enumerate(
        zip(PHOTOS, graphport.load(detector)(PHOTOS), strict=True), 10
    ):
        data["images"].append({"id": number, "file_name": path.name})
        for box, score in zip(found.boxes.tolist(), found.scores.tolist(), strict=True):
            entry = {"image_id": number, "category_id": 7, "bbox": xywh(box)}
            detections.append({**entry, "score": score})
            if min(entry["bbox"][2:]) > 5 and random.random() < 0.7:
                moved = (
                    np.array(entry["bbox"])
                    + random.normal(0, 0.06, 4) * np.tile(entry["bbox"][2:], 2)
                ).tolist()
                more = {
                    "id": len(data["annotations"]) + 1,
                    "area": moved[2] * moved[3],
                    "iscrowd": 0,
                }
                data["annotations"].append({**entry, "bbox": moved, **more})
    return data, detections


def evaluate(bundle, path, data, images=FOLDER, **settings):
    path.write_text(data if isinstance(data, str) else json.dumps(data), encoding="utf-8-sig")
    return cli("eval", bundle, "--images", images, "--annotations", path, "--json", **settings)


def test_the_figures_are_those_of_pycocotools(detector, labelled, tmp_path):
    data, detections = labelled
    as_text = {"categories": [{"id": "7", "name": "Face"}]}
    done = evaluate(detector.path, tmp_path / "a.json", data | as_text)
    assert "lowers its AP" in done.stderr
    truth = COCO()
    truth.dataset = data
    truth.createIndex()
    reference = COCOeval(truth, truth.loadRes(detections), "bbox")
    for step in (reference.evaluate, reference.accumulate, reference.summarize):
        step()
    ours = json.loads(done.stdout)
    assert 1 < ours["AP"] < ours["AP50"] < 99
    assert [ours["AP"], ours["AP50"], ours["AP75"]] == pytest.approx(
        100 * reference.stats[:3], abs=0.01
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"images": [{"id": 1, "file_name": "other.jpg"}]}, "None of the images"),
        ({"images": [{"id": 10, "file_name": p.name} for p in PHOTOS]}, "id 10 for 4 images"),
        ({"categories": [{"id": 0, "name": "face"}]}, "category_id 7, which its categories lack"),
        ({"categories": [{"id": 7, "name": "head"}]}, "Its own are named head"),
        (
            {"images": [{"id": 10, "file_name": PHOTOS[0].name, "height": 9, "width": 9}]},
            "says 9x9",
        ),
        (
            {"categories": [{"id": 7, "name": "cat"}, {"id": 8, "name": "dog"}]},
            "none of the model's classes",
        ),
        (
            {"annotations": [{"image_id": 10, "category_id": 7, "bbox": [0, 0, 1, float("nan")]}]},
            "finite",
        ),
        ({"annotations": []}, "no object of the model's classes"),
        ({"annotations": [{"image_id": 10}]}, "not a COCO annotation file"),
    ],
)
def test_annotations_that_do_not_belong(detector, labelled, change, message, tmp_path):
    assert (
        message
        in evaluate(detector.path, tmp_path / "a.json", labelled[0] | change, status=2).stderr
    )


def test_ids_may_be_written_as_floats(detector, labelled, tmp_path):
    data, _ = labelled
    floats = [
        {**a, "category_id": 7.0, "image_id": float(a["image_id"])} for a in data["annotations"]
    ]
    clean = evaluate(detector.path, tmp_path / "a.json", data).stdout
    assert (
        evaluate(detector.path, tmp_path / "a.json", data | {"annotations": floats}).stdout == clean
    )


def test_names_that_differ_by_case_are_two_classes(out, tmp_path):
    class Two(torch.nn.Module):
        def forward(self, images):
            shift = images.mean((1, 2, 3)).view(-1, 1, 1) * 1e-5
            boxes = torch.tensor([[[4.0, 4, 24, 24], [36, 36, 60, 60]]])
            return boxes + shift, torch.tensor([[[0.9, 0], [0, 0.8]]]) + shift

    preprocess = {"size": 64, "mean": (0, 0, 0), "std": (255, 255, 255)}
    graphport.convert(Two(), out, task="detection", preprocess=preprocess, labels=["K", "k"])
    (images := tmp_path / "images").mkdir()
    Image.new("RGB", (64, 64), "grey").save(images / "board.png")
    data = {
        "images": [{"id": 1, "file_name": "board.png"}],
        "categories": [{"id": 1, "name": "k"}, {"id": 2, "name": "K"}],
        "annotations": [
            {"image_id": 1, "category_id": 2, "bbox": [4, 4, 20, 20]},
            {"image_id": 1, "category_id": 1, "bbox": [36, 36, 24, 24]},
        ],
    }
    assert json.loads(evaluate(out, tmp_path / "a.json", data, images).stdout)["AP"] > 99.9


def test_images_that_are_missing_are_counted_out_aloud(detector, labelled, tmp_path):
    shutil.copy(PHOTOS[0], tmp_path)
    done = evaluate(detector.path, tmp_path / "a.json", labelled[0], images=tmp_path)
    assert "3 annotated images" in done.stderr
    assert json.loads(done.stdout)["images"] == 1


@pytest.mark.parametrize(
    "table",
    [
        "astronaut.jpg {best}\n\ncat.jpg {worst}\n",
        "My labels\r\nFile;Notes;Label\r\nastronaut.jpg;x;{best}\r\n;;\r\ncat.jpg;;{worst}\r\n",
        "astronaut.jpg\t{best}.0\ncat.jpg\t{worst}.000e+00",
        'astronaut.jpg,"{best_name}"\nphotos\\cat.jpg,"{worst_name}"',
    ],
)
def test_a_classifiers_table(lab, table, tmp_path, out):
    first, second = graphport.load(graphport.convert("toy:plain", out))(PHOTOS[:2])
    text = table.format(
        best=first.labels[0],
        worst=second.labels[-1],
        best_name=first.names[0],
        worst_name=second.names[-1],
    )
    assert json.loads(evaluate(out, tmp_path / "a.csv", text).stdout) == {
        "top1": 50,
        "top5": 100,
        "images": 2,
    }
    assert (
        "line 1: '4' is not one" in evaluate(out, tmp_path / "a.csv", "cat.jpg 4", status=2).stderr
    )


def test_both_flags_are_needed(detector):
    assert (
        "Give both" in cli_json("eval", detector.path, "--images", FOLDER, status=2)["error"]["fix"]
    )
