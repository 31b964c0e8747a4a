import json
import os
from dataclasses import replace

import cv2
import numpy as np
import onnx
import pytest

import graphport
from graphport import RequestError, VerificationError
from graphport_mmconfig._reader import parse_config
from graphport_openmmlab._deploy import contracts
from support import PHOTOS, SHARED, needs_shared
from support.deploy import INPUT_AXES, LOAD, deploy, deploy_config, seeded, write_config
from support.running import cli, contents, declared, run_onnx

PICTURES = ["output_onnxruntime.jpg", "output_pytorch.jpg"]
ROWS = {0: "batch", 1: "num_dets"}
BACKEND = """
import shutil
import onnxruntime
from graphport.plugin import Availability, Backend, hookimpl

GRAPHPORT_API = 1

def engine(artifact):
    return artifact.folder / f"{artifact.model.stem}.engine"

class Runner:
    def __init__(self, artifact, request):
        self.session = onnxruntime.InferenceSession(engine(artifact).read_bytes())
    def run(self, feeds):
        names = [output.name for output in self.session.get_outputs()]
        return dict(zip(names, self.session.run(names, feeds)))
    def close(self):
        pass

@hookimpl
def graphport_backends():
    yield Backend(
        name="engine",
        summary="writes a file beside the model",
        availability=lambda request: Availability(),
        compile=lambda made, request: {"at": shutil.copy(made.model, engine(made)).name},
        open=Runner,
        read_config=lambda sections, device: sections["engine_params"],
    )
"""


def noise(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def sdk_tasks(bundle):
    return json.loads(bundle.file("pipeline.json").read_text())["pipeline"]["tasks"]


def test_a_dynamic_detector_from_the_command_line(detector, tmp_path):
    values = deploy_config(
        dynamic_axes={"input": INPUT_AXES, "dets": ROWS, "labels": ROWS},
        settings={"post_processing": {"keep_top_k": 100, "pre_top_k": 5000}},
    )
    config = write_config(tmp_path / "deploy.py", values)
    done = cli("deploy", config, *detector, PHOTOS[0], "--dump-info", cwd=tmp_path)
    assert "Verified" in done.stdout
    info = ["deploy.json", "detail.json", "pipeline.json"]
    assert set(os.listdir(tmp_path)) == {
        *("deploy.py", "end2end.onnx", "end2end.onnx.manifest.json", *PICTURES, *info)
    }
    bundle = graphport.Bundle(tmp_path / "end2end.onnx")
    assert any("post_processing's keep_top_k" in text for text in bundle.manifest.notes)
    assert onnx.load(bundle.model).opset_import[0].version == 11
    assert declared(bundle.model) == {
        "input": ["batch", 3, "height", "width"],
        "dets": ["batch", "num_dets", 5],
        "labels": ["batch", "num_dets"],
    }
    dets, labels = run_onnx(bundle.model, noise(2, 3, 96, 160)).values()
    assert (dets.shape, labels.shape, labels.dtype) == ((2, 20, 5), (2, 20), np.int64)
    assert (np.diff(dets[..., 4]) <= 0).all()

    photo, ours, theirs = (cv2.imread(str(tmp_path / name)) for name in (PHOTOS[0], *PICTURES))
    assert cv2.absdiff(ours, theirs).mean() < 0.1 < (cv2.absdiff(ours, photo) > 100).sum()
    (model,) = json.loads((tmp_path / "deploy.json").read_text())["models"]
    assert (model["net"], model["weights"], model["dynamic_shape"]) == ("end2end.onnx", "", True)
    prepare, _, finish = sdk_tasks(bundle)
    assert [step["type"] for step in prepare["transforms"][1:4]] == ["Resize", "Pad", "Normalize"]
    assert (finish["component"], finish["params"]["max_per_img"]) == ("ResizeBBox", 20)


def test_the_2021_form_with_own_names_and_a_shape_that_stretches(detector, tmp_path):
    values = parse_config(
        "codebase = 'mmdet'\nbackend = 'onnxruntime'\n"
        "pytorch2onnx = dict(save_file='own.onnx', input_shape=[96, 64], input_names=['images'],"
        " output_names=['boxes', 'scores'], dynamic_axes={'images': {0: 'n'}})",
        name="old.py",
    )
    usual = deploy(values, detector, tmp_path, "--no-verify").manifest
    assert usual.description["preprocess"]["resize"].startswith("fit")
    assert any("give --stretch" in text for text in usual.notes)
    bundle = deploy(values, detector, tmp_path, "--stretch")
    assert bundle.verified
    assert declared(tmp_path / "work/own.onnx") == {
        "images": ["n", 3, 64, 96],
        "boxes": ["n", 20, 5],
        "scores": ["n", 20],
    }
    assert bundle.manifest.description["preprocess"]["resize"] == "stretch"
    assert len(graphport.load(bundle)(PHOTOS[0]))


def test_a_backend_needs_only_to_read_its_part(classifier, install, tmp_path):
    install("engine", source=BACKEND)
    values = deploy_config("mmpretrain", backend="engine", dynamic_axes={"input": {0: "batch"}})
    bundle = deploy(
        values | {"engine_params": {"batch": "1..4"}}, classifier, tmp_path, "--dump-info"
    )
    assert (bundle.verified, str(bundle.manifest.batch)) == (True, "1..4")
    assert {"end2end.engine", "output_engine.jpg"} < set(os.listdir(tmp_path / "work"))
    assert declared(bundle.model) == {"input": ["batch", 3, 64, 64], "output": ["batch", 7]}
    scores = run_onnx(bundle.model, noise(3, 3, 64, 64))["output"]
    np.testing.assert_allclose(scores.sum(axis=1), 1, rtol=1e-5)
    assert (
        json.loads(bundle.file("deploy.json").read_text())["models"][0]["net"] == "end2end.engine"
    )
    assert sdk_tasks(bundle)[2]["params"] == {"num_classes": 7, "topk": 5}

    values = deploy_config("mmpretrain", backend="engine", input_shape=[64, 64])
    with pytest.raises(RequestError, match="input_shape is 64x64"):
        deploy(values | {"engine_params": {"size": 96}}, classifier, tmp_path)


def test_a_model_of_one_size_gets_that_size(tmp_path):
    steps = [LOAD, {"type": "Resize", "scale": 224}, {"type": "PackInputs"}]
    arch = {"embed_dims": 8, "num_layers": 1, "num_heads": 2, "feedforward_channels": 8}
    small = {"model.backbone.arch": arch | {"_delete_": True}, "model.head.in_channels": 8}
    config = "vision_transformer/vit-base-p32_64xb64_in1k.py"
    model = seeded(tmp_path, "mmpretrain", config, steps, small)
    values = deploy_config("mmpretrain", opset_version=14, dynamic_axes=[INPUT_AXES, {0: "batch"}])
    bundle = deploy(values, model, tmp_path)
    assert declared(bundle.model)["input"] == ["batch", 3, 224, 224]
    assert any("takes 224x224 only" in text for text in bundle.manifest.notes)


def test_a_dynamic_segmenter(segmenter, tmp_path):
    values = deploy_config("mmseg", dynamic_axes={"input": INPUT_AXES, "output": INPUT_AXES})
    bundle = deploy(values, segmenter, tmp_path)
    assert bundle.verified
    assert declared(bundle.model)["output"] == ["batch", 1, "height", "width"]
    mask = run_onnx(bundle.model, noise(2, 3, 40, 72))["output"]
    assert (mask.shape, mask.dtype) == ((2, 1, 40, 72), np.int64)


def test_logits_at_the_size_that_the_image_gets(segmenter, tmp_path):
    image = tmp_path / "wide.png"
    cv2.imwrite(str(image), cv2.resize(cv2.imread(str(PHOTOS[0])), (300, 200)))
    values = deploy_config("mmseg", settings={"with_argmax": False})
    bundle = deploy(values, segmenter, tmp_path, image=image)
    assert bundle.verified
    assert declared(bundle.model) == {"input": [1, 3, 64, 96], "output": [1, 5, 64, 96]}


def test_a_fault_in_the_delivered_tensor_is_caught(classifier, tmp_path, monkeypatch):
    (part,) = contracts.LAYOUTS["classes", "final"]

    def mirrored(editor, specs):
        value, spec = part.make(editor, specs)
        return editor.op("Gather", value, list(range(7))[::-1], axis=1), spec

    monkeypatch.setitem(contracts.LAYOUTS, ("classes", "final"), (replace(part, make=mirrored),))
    work = tmp_path / "work"
    work.mkdir()
    (work / "end2end.onnx").write_text("an earlier one")
    before = contents(work)
    with pytest.raises(VerificationError):
        deploy(deploy_config("mmpretrain"), classifier, tmp_path, "--dump-info")
    assert contents(work) == before

    # Unchecked, the fault shows in the backend's picture alone.
    assert not deploy(deploy_config("mmpretrain"), classifier, tmp_path, "--no-verify").verified
    assert (work / PICTURES[0]).read_bytes() != (work / PICTURES[1]).read_bytes()


def test_bad_requests_leave_no_files(classifier, tmp_path):
    values = deploy_config("mmpretrain")
    with pytest.raises(RequestError, match="for segmentation, and the model for classification"):
        deploy(deploy_config("mmseg"), classifier, tmp_path)
    with pytest.raises(RequestError, match="no image file"):
        deploy(values, classifier, tmp_path, image=tmp_path / "absent.jpg")
    with pytest.raises(RequestError, match="is not an image"):
        deploy(values, classifier, tmp_path, image=classifier[0])
    config = write_config(tmp_path / "deploy.py", deploy_config(save_file="../up.onnx"))
    assert (
        "save_file" in cli("deploy", config, *classifier, PHOTOS[0], status=2, cwd=tmp_path).stderr
    )
    assert os.listdir(tmp_path) == ["deploy.py"]

    (tmp_path / "work").mkdir()
    (tmp_path / "work" / PICTURES[1]).touch()
    with pytest.raises(RequestError, match="An output would replace"):
        deploy(values, classifier, tmp_path, image=tmp_path / "work" / PICTURES[1])


def find_people(file, photo):
    """A client of mmdeploy's RTMDet-nano export."""
    image = cv2.imread(str(photo))
    ratio = 320 / max(image.shape[:2])
    small = cv2.resize(image, None, fx=ratio, fy=ratio)
    canvas = np.full((320, 320, 3), 114, np.float32)
    canvas[: small.shape[0], : small.shape[1]] = small
    tensor = (canvas - (103.53, 116.28, 123.675)) / (57.375, 57.12, 58.395)
    outputs = run_onnx(file, tensor.transpose(2, 0, 1)[None].astype(np.float32))
    dets, labels = outputs["dets"][0], outputs["labels"][0]
    keep = dets[:, 4] > 0.3
    return dets[keep, :4].clip(0, small.shape[1::-1] * 2), dets[keep, 4], labels[keep]


@needs_shared
def test_a_client_of_mmdeploys_export_reads_ours(tmp_path):
    folder = SHARED / "data/weights/rtmdet"
    stock = json.loads((SHARED / "golden/mmdeploy/deploy_configs.json").read_text())
    model = folder / "rtmdet_nano_person.config.json", folder / "rtmdet_nano_person.pth"
    values = stock["mmdet/detection/detection_onnxruntime_dynamic.py"]
    bundle = deploy(values, model, tmp_path, "--no-verify")
    theirs = folder / "rtmdet_nano_person_end2end.onnx"
    assert list(declared(bundle.model)) == list(declared(theirs))
    people = 0
    for photo in PHOTOS:
        (boxes, scores, labels), wanted = (find_people(f, photo) for f in (bundle.model, theirs))
        np.testing.assert_allclose(boxes, wanted[0], atol=0.01)
        np.testing.assert_allclose(scores, wanted[1], atol=1e-4)
        np.testing.assert_array_equal(labels, wanted[2], strict=True)
        people += len(scores)
    assert people >= 3
