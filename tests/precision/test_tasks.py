"""The budget for detectors, classifiers and segmenters, in the forms that a graph can take."""

import json
import shutil

import cv2
import numpy as np
import onnx
import pytest

import graphport
from graphport.plugin import FileLayout
from support import reduced, yolo_world
from support.running import cli_json, statuses


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return reduced.crops(tmp_path_factory.mktemp("crops"))


@pytest.fixture(scope="module")
def annotations(detector, images):
    """Every other box that the FP32 detector finds, a little off."""
    paths = sorted(images.iterdir())
    boxes = [
        {"image_id": number, "category_id": 1, "bbox": [x1 + 0.5, y1, x2 - x1, y2 - y1]}
        for number, found in enumerate(graphport.load(detector)(paths))
        for x1, y1, x2, y2 in found.boxes[::2].tolist()
    ]
    listed = [{"id": number, "file_name": path.name} for number, path in enumerate(paths)]
    categories = [{"id": 1, "name": detector.manifest.labels[0]}]
    path = images.with_name("annotations.json")
    path.write_text(json.dumps({"images": listed, "annotations": boxes, "categories": categories}))
    return path


def test_a_detector_with_free_axes_keeps_decoding_in_float(detector, images, annotations, out):
    options = {"images": images, "annotations": annotations, "embed_preprocess": True}
    bundle = graphport.convert(detector, out, precision="int8", max_drop=60, **options)
    assert bundle.verified
    assert {"fp32 selection", "fp32 batch", "int8 batch", "int8 shapes"} <= set(statuses(bundle))
    (measured,) = bundle.manifest.budget.measurements
    assert (measured.metric, measured.basis) == ("AP50", "labels")
    assert measured.before > measured.after > 0
    assert measured.estimate is not None
    rounded = [n.input[0] for n in onnx.load(bundle.model).graph.node if "Quantize" in n.op_type]
    assert rounded
    assert not [name for name in rounded if name.startswith(("decode", "nms"))]
    assert cli_json("verify", out)["verified"]


@pytest.mark.long
def test_masks_that_the_metric_does_not_see_are_checked(images, tmp_path, out):
    weights, branch = yolo_world.state_dict(masks=True), "bbox_head.head_module.proto_pred."
    weights[f"{branch}conv1.bn.weight"][0] *= 3000
    weights[f"{branch}conv2.conv.weight"][:, 0] /= 3000
    source = yolo_world.save(tmp_path / "a.pth", weights, yolo_world.config(masks=True))
    fp32 = graphport.convert(source, tmp_path / "fp32", texts="cat,dog", runtime_texts=True)
    with pytest.raises(graphport.VerificationError) as caught:
        graphport.convert(fp32, out, precision="int8", images=images, max_drop=20)
    assert "int8 masks" in [check.name for check in caught.value.checks if check.status == "failed"]
    stored = graphport.write_dataset(fp32, out, images=images, format="vacc-npz", count=1)
    assert stored.shapes["text_features"] == (1, 2, yolo_world.TEXT_WIDTH)


def test_stored_samples_that_are_not_normalised_are_refused(detector, tmp_path, out):
    stored = reduced.arrays(tmp_path / "stored", gain=100, images=(1, 3, 96, 96))
    with pytest.raises(graphport.RequestError, match="not normalised"):
        graphport.convert(detector, out, precision="int8", calibration=stored)


def test_a_contract_is_measured_through_its_file(checkpoint, images, tmp_path):
    layout = FileLayout(tmp_path / "face.onnx")
    options = {"size": 96, "opset": 11, "outputs": "raw", "contract": "scrfd"}
    bundle = graphport.convert(checkpoint, layout, precision="fp16", images=images, **options)
    assert bundle.verified
    assert bundle.manifest.inputs[0].name == "input.1"
    assert [each.basis for each in bundle.manifest.budget.measurements] == ["estimate"] * 2


def test_a_detector_that_finds_nothing_is_not_called_verified(detector, images, out):
    options = {"score_threshold": 1, "size": 96, "batch": 1}
    with pytest.raises(graphport.VerificationError, match="finds nothing"):
        graphport.convert(detector, out, precision="fp16", images=images, **options)
    assert not out.exists()


def test_annotations_of_other_images_are_refused(detector, images, annotations, tmp_path, out):
    data = json.loads(annotations.read_text())
    for change, message in (
        ({"file_name": "elsewhere.png"}, "None of the images"),
        ({"height": 7, "width": 7}, "says 7x7"),
    ):
        wrong = tmp_path / "wrong.json"
        wrong.write_text(json.dumps(data | {"images": [i | change for i in data["images"]]}))
        options = {"images": images, "annotations": wrong, "size": 96, "batch": 1}
        with pytest.raises(graphport.RequestError, match=message):
            graphport.convert(detector, out, precision="fp16", **options)
    assert not out.exists()


def test_a_classifier_with_a_fixed_batch_and_labels(lab, tmp_path, out):
    (images := tmp_path / "images").mkdir()
    for number, cells in enumerate(np.random.default_rng(0).integers(0, 256, (280, 4, 4, 3))):
        cv2.imwrite(str(images / f"{number}.png"), cv2.resize(np.uint8(cells), (32, 32)))
    paths = sorted(images.iterdir())
    source = graphport.convert("toy:plain", tmp_path / "fp32", batch=3)
    best = [result.labels[0] for result in graphport.load(source)(paths)]
    table = tmp_path / "labels.csv"
    table.write_text("".join(f"{p.name},{label}\n" for p, label in zip(paths, best, strict=True)))
    bundle = graphport.convert(source, out, precision="int8", images=images, annotations=table)
    (measured,) = bundle.manifest.budget.measurements
    assert (measured.metric, measured.before, measured.after) == ("top1", 100, 100)
    assert measured.interval[1] > 1  # even so many right answers leave some doubt


@pytest.mark.parametrize("outputs", ["final", "raw"])
def test_a_segmenter_is_scored_as_eval_scores_it(outputs, lab, images, tmp_path, out):
    few, labels = tmp_path / "few", tmp_path / "labels"
    for folder in (few, labels):
        folder.mkdir()
    for path in sorted(images.iterdir())[:4]:  # too few to split, so all of them are measured
        shutil.copy(path, few)
        cv2.imwrite(str(labels / path.name), np.uint8(2 - cv2.imread(str(path)).argmax(2)))
    options = {"images": few, "annotations": labels, "outputs": outputs, "loader": "lab-painter"}
    bundle = graphport.convert("painter:[{}, {}]", out, precision="fp16", **options)
    measured = bundle.manifest.budget.measurements[-1]
    scored = cli_json("eval", out, "--images", few, "--annotations", labels)
    assert measured.after == pytest.approx(scored["mIoU"], abs=1e-3)
    assert measured.before == pytest.approx(measured.after, abs=0.2)
    assert abs(measured.estimate) < 0.1
