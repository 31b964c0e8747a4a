"""Files that other tools wrote. ``-rP`` prints the figures of the manual."""

import cv2
import onnx
import pytest

import graphport
from support import PHOTOS, SHARED, coco, needs_shared, yolos
from support.running import cli, cli_json
from support.seeded import assert_same_detections

WEIGHTS, FACES = SHARED / "data/weights", SHARED / "data/images/widerface_val"
IMAGE = cv2.imread(str(PHOTOS[1]))[:, :-37]


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def exported(path, **settings):
    from ultralytics import YOLO

    return YOLO(path).export(format="onnx", simplify=False, opset=17, **settings)


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        ("yolov8n-seg", {"dynamic": True}),
        long("yolo11n", {"batch": 2}),
        long("yolo11n", {"nms": True}),
        long("yolo26n", {"nms": False}),
        long("yolov8n-pose", {}),
        long("yolov8n-obb", {}),
        long("yolov8n-rtdetr", {}),
        long("yolo11n-cls", {}),
    ],
)
def test_ultralytics_exports_give_what_their_checkpoints_give(
    config, settings, tmp_path, out, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    with yolos.library():
        path = yolos.checkpoint(config, tmp_path, 1 if "pose" in config else 3)
        file = exported(path, **settings)
    found = graphport.load(graphport.convert(file, out))(IMAGE)
    own = graphport.convert(path, tmp_path / "own", nms_free=settings.get("nms") is False)
    wanted = graphport.load(own)(IMAGE)
    assert type(found) is type(wanted)
    if "cls" in config:
        assert found.scores == pytest.approx(wanted.scores, abs=1e-4)
        return
    labels = getattr(wanted, "labels", 0 * wanted.scores)
    for row, place in assert_same_detections(wanted.boxes, wanted.scores, labels, found)[:5]:
        if "seg" in config:
            assert (wanted.masks[row] != found.masks[place]).mean() < 1e-4
        if "pose" in config:
            assert found.keypoints[place] == pytest.approx(wanted.keypoints[row], abs=0.1)


@pytest.mark.long
def test_a_dynamic_export_has_the_limits_of_its_nms_and_its_stride(tmp_path, out, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with yolos.library():
        file = exported(yolos.checkpoint("yolov8n-p6", tmp_path), dynamic=True, nms=True, batch=3)
    assert graphport.convert(file, out).manifest.batch.high == 3
    for options in ({"batch": "dynamic"}, {"batch": 4}, {"size": 160}):
        with pytest.raises(graphport.RequestError):
            graphport.convert(file, tmp_path / "wider", **options)


@pytest.mark.long
def test_a_classifier_that_is_not_square_stretches(tmp_path, out, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with yolos.library():
        from ultralytics import YOLO

        file = exported(yolos.checkpoint("yolo11n-cls", tmp_path), imgsz=(64, 160))
        wanted = YOLO(file, task="classify").predict(IMAGE, imgsz=(64, 160))[0].probs.data
    found = graphport.load(graphport.convert(file, out))(IMAGE)
    assert found.scores == pytest.approx(wanted[found.labels.tolist()].tolist(), abs=1e-4)


@needs_shared
def test_the_ultra_light_face_detector(tmp_path, out):
    (tmp_path / "face.txt").write_text("face")
    flags = ("--task", "detection", "--layout", "boxes-scores", "--labels", tmp_path / "face.txt")
    cli(
        WEIGHTS / "onnx/version-RFB-320.onnx",
        *flags,
        "--preprocess",
        "mean=127",
        "std=128",
        "-o",
        out,
    )
    score = cli_json(
        "eval", out, "--images", FACES / "images", "--annotations", FACES / "annotations.json"
    )
    print(score)
    assert score["AP50"] > 30


@needs_shared
def test_a_fork_with_another_head_is_refused(out):
    refused = cli(WEIGHTS / "onnx/yolov8-lite-t.onnx", "-o", out, status=2)
    assert "do not fit its metadata" in refused.stderr


RTMDET = {
    "layout": "dets-labels",
    "labels": ["person"],
    "preprocess": {"size": 320, "resize": "fit-half-up", "pad_value": 114, "color_order": "BGR"}
    | {"mean": (103.53, 116.28, 123.675), "std": (57.375, 57.12, 58.395)},
}


@needs_shared
def test_mmdeploys_rtmdet_has_the_ap_of_its_checkpoint(out):
    graphport.convert(WEIGHTS / "rtmdet/rtmdet_nano_person_end2end.onnx", out, **RTMDET)
    score = cli_json("eval", out, "--images", coco.IMAGES, "--annotations", coco.ANNOTATIONS)
    print(score)
    assert score["AP"] == pytest.approx(39.32, abs=0.5)


@needs_shared
@pytest.mark.long
@pytest.mark.parametrize("name", ["rtmdet", "yolo11n"])
def test_int8_leaves_the_files_own_decoding_in_float(name, tmp_path, out, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file, options = WEIGHTS / "rtmdet/rtmdet_nano_person_end2end.onnx", RTMDET
    if name == "yolo11n":
        (tmp_path / "yolo.pt").symlink_to(WEIGHTS / "ultralytics/yolo11n-from-int8.pt")
        with yolos.library():
            file, options = exported("yolo.pt", imgsz=320), {}
    bundle = graphport.convert(file, out, precision="int8", images=coco.IMAGES, **options)
    print(bundle.manifest.budget)
    assert bundle.verified
    nodes = onnx.load(bundle.model).graph.node
    rounded = {node.input[0] for node in nodes if node.op_type == "QuantizeLinear"}
    decoding = [n for n in nodes if "/dfl/" in n.name or n.op_type in ("TopK", "NonMaxSuppression")]
    assert rounded
    assert decoding
    assert not rounded.intersection(name for node in decoding for name in node.output)
