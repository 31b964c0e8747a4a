"""Seeded models of each family, against ultralytics' own loading and ``predict``."""

import cv2
import numpy as np
import pytest
from torchvision import transforms

import graphport
from support import PHOTOS, yolos
from support.running import cli
from support.seeded import assert_same_detections, twins

IMAGE = cv2.imread(str(PHOTOS[1]))[:, :-37]


def long(*values):
    return [pytest.param(each, marks=pytest.mark.long) for each in values]


def convert(path, out, **options):
    bundle = graphport.convert(path, out, **options)
    assert bundle.verified
    return graphport.load(bundle)(IMAGE)


def assert_boxes(result, found):
    boxes = result.boxes
    return assert_same_detections(boxes.xyxy, boxes.conf, boxes.cls, found)


@pytest.mark.parametrize(
    "config",
    [
        "yolo11n",
        "yolov8n-worldv2",
        *long("yolov3-tiny", "yolov5n", "yolov6n", "yolov8n", "yolov8n-p6", "yolov9t"),
        *long("yolov10n", "yolo12n", "yolo26n", "yolov8n-world", "yoloe-11n"),
    ],
)
def test_boxes(config, tmp_path, out):
    path = yolos.checkpoint(config, tmp_path)
    found = convert(path, out)
    assert_boxes(yolos.predict(path, IMAGE), found)
    assert found.class_names == ("cat", "dog", "cup")


@pytest.mark.parametrize("config", ["yolo26n", *long("yolov10n", "yolo26n-seg", "yoloe-26n")])
def test_the_head_that_needs_no_nms(config, tmp_path, out):
    path = yolos.checkpoint(config, tmp_path)
    assert_boxes(yolos.predict(path, IMAGE, nms=False), convert(path, out, nms_free=True))


@pytest.mark.parametrize("config", ["yolov8n-rtdetr", *long("rtdetr-l")])
def test_rt_detr(config, tmp_path, out):
    path = yolos.checkpoint(config, tmp_path)
    assert_boxes(yolos.predict(path, IMAGE), convert(path, out, batch="1..2"))
    cli("verify", out)


@pytest.mark.parametrize(
    "config", ["yolov8n-seg", *long("yolo11n-seg", "yolo26n-seg", "yoloe-11n-seg", "yoloe-26n-seg")]
)
def test_masks(config, tmp_path, out):
    from ultralytics.utils.ops import scale_masks

    path = yolos.checkpoint(config, tmp_path)
    found, result = convert(path, out), yolos.predict(path, IMAGE)
    places = twins(result.boxes.xyxy, result.boxes.conf, result.boxes.cls, found)
    assert min(places) >= 0
    masks = np.zeros((len(found), *IMAGE.shape[:2]), bool)  # ultralytics leaves out empty ones
    masks[places] = scale_masks(result.masks.data[None], IMAGE.shape[:2])[0].numpy() > 0.5
    differing = np.sum(masks != np.asarray(found.masks))
    assert differing < 1e-3 * masks.sum()


@pytest.mark.parametrize("config", ["yolo11n-pose", *long("yolov8n-pose", "yolo26n-pose")])
def test_poses(config, tmp_path, out):
    path = yolos.checkpoint(config, tmp_path, classes=1)
    found, result = convert(path, out), yolos.predict(path, IMAGE)
    assert found.keypoint_names[:2] == ("nose", "left_eye")
    for row, place in assert_boxes(result, found):
        np.testing.assert_allclose(found.keypoints[place], result.keypoints.xy[row], atol=0.1)
        np.testing.assert_allclose(
            found.keypoint_scores[place], result.keypoints.conf[row], atol=1e-3
        )


@pytest.mark.long
def test_keypoints_of_several_classes_belong_to_detections(tmp_path, out):
    path = yolos.checkpoint("yolo11n-pose", tmp_path)
    found, result = convert(path, out, select_first=True), yolos.predict(path, IMAGE)
    for row, place in assert_boxes(result, found):
        np.testing.assert_allclose(found.keypoints[place], result.keypoints.xy[row], atol=0.1)
    assert len(found.to_json()["detections"][0]["keypoint_scores"]) == 17


@pytest.mark.parametrize("outputs", ["final", "raw"])
@pytest.mark.parametrize("config", ["yolov8n-obb", *long("yolo26n-obb")])
def test_rotated_boxes(config, outputs, tmp_path, out):
    path = yolos.checkpoint(config, tmp_path)
    found, boxes = convert(path, out, outputs=outputs), yolos.predict(path, IMAGE).obb
    assert_same_detections(boxes.xywhr, boxes.conf, boxes.cls, found)


@pytest.mark.parametrize("config", ["yolo11n-cls", *long("yolo26n-cls")])
def test_classes(config, tmp_path, out):
    from ultralytics.data.augment import classify_transforms

    model = yolos.seeded(config)
    model.transforms = classify_transforms(yolos.SIDE, mean=(0.4, 0.5, 0.6), std=(0.2, 0.3, 0.4))
    path = yolos.save(model, tmp_path / "best.pt")
    found, scores = convert(path, out), yolos.predict(path, IMAGE).probs.data
    np.testing.assert_allclose(found.scores, scores[found.labels.tolist()], atol=1e-4)


def classifier_with(folder, *geometry):
    model = yolos.seeded("yolo11n-cls")
    model.transforms = transforms.Compose([*geometry, transforms.ToTensor()])
    return yolos.save(model, folder / "best.pt")


def test_a_classifier_that_stretches(tmp_path, out):
    path = classifier_with(tmp_path, transforms.Resize((yolos.SIDE, yolos.SIDE)))
    found, scores = convert(path, out), yolos.predict(path, IMAGE).probs.data
    np.testing.assert_allclose(found.scores, scores[found.labels.tolist()], atol=1e-4)


@pytest.mark.parametrize("crop", [(), (transforms.CenterCrop(96),)], ids=["none", "smaller"])
def test_a_classifier_whose_transforms_end_at_another_size(crop, tmp_path, out):
    with pytest.raises(graphport.RequestError, match="do not end at its imgsz"):
        convert(classifier_with(tmp_path, transforms.Resize(yolos.SIDE), *crop), out)


def test_classes_that_are_numbered_from_one(tmp_path, out):
    model = yolos.seeded("yolo11n-cls")
    model.names = dict(enumerate("abc", 1))
    with pytest.raises(graphport.RequestError, match="not numbered from 0 to 2"):
        convert(yolos.save(model, tmp_path / "best.pt"), out)


def test_a_dynamic_batch_with_the_least_padding(tmp_path, out):
    from ultralytics import YOLO

    path = yolos.checkpoint("yolov8n", tmp_path)
    found = convert(path, out, batch="dynamic", pad_to_stride=True)
    assert_boxes(YOLO(path).predict(IMAGE, verbose=False)[0], found)


@pytest.mark.parametrize(
    "config",
    long("yolo11n", "yolo26n-seg", "yolo11n-pose", "yolo11n-obb", "yolo11n-cls")
    + long("yolov8n-rtdetr", "yolov8n-worldv2", "yoloe-11n-seg"),
)
def test_the_dynamo_exporter(config, tmp_path, out):
    path = yolos.checkpoint(config, tmp_path)
    assert graphport.convert(path, out, exporter="dynamo", batch="1..3").verified


def test_prompts_are_chosen_among_the_stored_ones_or_given_as_features(tmp_path):
    model = yolos.seeded("yolov8n-worldv2")
    path = yolos.save(model, tmp_path / "world.pt")
    model.txt_feats, model.names, model.model[-1].nc = model.txt_feats[:, [2, 0]], ["cup", "cat"], 2
    result = yolos.predict(yolos.save(model, tmp_path / "two.pt"), IMAGE)
    assert_boxes(result, convert(path, tmp_path / "stored", texts="cup,cat"))
    np.save(tmp_path / "features.npy", model.txt_feats[0].numpy())
    found = convert(
        path, tmp_path / "given", texts="a,b", text_embeddings=tmp_path / "features.npy"
    )
    assert_boxes(result, found)
    assert found.class_names == ("a", "b")
    with pytest.raises(graphport.UnavailableError, match="--text-embeddings"):
        graphport.convert(path, tmp_path / "new", texts="zebra")
