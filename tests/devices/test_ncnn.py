"""What is particular to ncnn."""

import sys
from importlib.metadata import distribution

import pytest
import torch
from torch import nn

import graphport
from layouts import test_flags
from openmmlab.tiny import ALL_MODELS
from support import PHOTOS, graphs, yolos
from support.running import cli, cli_json

FIXED = {"backend": "ncnn", "size": 96, "batch": 1}
PIXELS = {"size": 32, "mean": 128, "std": 64}
LAYERS = """net (float[1, 3, 8, 8] x) => (float[1, 3, 8, 8] y) {{ {} }}"""


@pytest.fixture(scope="module")
def bundle(detector, tmp_path_factory):
    return graphport.convert(detector.path, tmp_path_factory.mktemp("ncnn") / "out", **FIXED)


@pytest.fixture
def pnnx(site):
    """Puts a shell script in the converter's place, for the commands that a test starts."""
    if sys.platform == "win32":
        pytest.skip("the stand-in is a shell script")

    def write(script):
        (site / "pnnx").mkdir()
        (site / "pnnx/__init__.py").touch()
        if script:
            (site / "pnnx/pnnx").write_text(f"#!/bin/sh\n{script}\n")
            (site / "pnnx/pnnx").chmod(0o755)

    return write


def real_pnnx():
    return distribution("pnnx").locate_file("pnnx/pnnx")


def test_the_manifest_maps_the_names(bundle):
    assert bundle.verified
    (entry,) = bundle.manifest.backends
    names = {each.name: each.backend_name for each in entry.tensors}
    assert names == {"images": "in0", "boxes": "out0", "scores": "out1", "keypoints": "out2"}


def test_a_segmenter_stops_before_its_argmax(out):
    torch.manual_seed(0)
    described = {"task": "segmentation", "preprocess": PIXELS, "backend": "ncnn"}
    bundle = graphport.convert(nn.Conv2d(3, 4, 3, padding=1), out, **described)
    assert bundle.verified
    assert [spec.dtype for spec in bundle.manifest.outputs] == ["float32"]
    with pytest.raises(graphport.GraphportError, match="cannot take these operators: ArgMax"):
        graphport.convert(nn.Conv2d(3, 4, 3), out.with_name("final"), outputs="final", **described)


@pytest.mark.parametrize(
    "body",
    [
        "<int64[3] p = {2, 0, -2}> { y = Gather <axis = 1> (x, p) }",
        "<int64[1] a = {-1}, int64[1] b = {-99}, int64[1] c = {3}> { y = Slice (x, a, b, c, a) }",
    ],
)
def test_what_pnnx_converts_wrongly_gets_another_form(body, tmp_path, out):
    source = graphs.write(tmp_path / "net.onnx", LAYERS.replace("{{ {} }}", body))
    assert graphport.convert(source, out, backend="ncnn").verified


@pytest.mark.long
def test_a_top_down_pose_model_stops_at_its_maps(tmp_path, out):
    flags = ("--backend", "ncnn", "--cfg-options", "model.test_cfg.flip_test=False")
    assert cli_json(ALL_MODELS["rtmpose"].save(tmp_path), *flags, "-o", out)["verified"]
    assert [spec.name for spec in graphport.Bundle(out).manifest.outputs] == ["simcc_x", "simcc_y"]


@pytest.mark.parametrize(
    ("config", "options"),
    [
        ("yolo26n", {"nms_free": True}),
        pytest.param("yolo11n-obb", {"opset": 12}, marks=pytest.mark.long),
        *(
            pytest.param(f"yolo11n{kind}", {}, marks=pytest.mark.long)
            for kind in ("", "-seg", "-cls", "-pose")
        ),
    ],
)
def test_ultralytics(config, options, tmp_path, out):
    with yolos.library():
        path = yolos.checkpoint(config, tmp_path)
    assert graphport.convert(path, out, backend="ncnn", **options).verified


def test_an_onnx_file_that_its_metadata_describes(tmp_path, out):
    path = test_flags.write(tmp_path, test_flags.FILES["yolov8"], **test_flags.ULTRALYTICS)
    assert graphport.convert(path, out, backend="ncnn").verified
    test_flags.assert_finds_the_colours(out)


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("echo out of luck; kill -SEGV $$", "Its last line is: out of luck"),
        ("exit 0", "pnnx, failed"),
        ('{} "$@"; sed -i.old s/out0/lost/ net.ncnn.param', "its model does not run"),
        ('{} "$@"; sed -i.old "s/^Sigmoid/TanH/" net.ncnn.param', "of its largest value"),
    ],
    ids=["crash", "nothing", "unusable", "wrong"],
)
def test_a_fault_of_the_converter_stops_the_conversion(script, message, pnnx, tmp_path, out):
    pnnx(script.format(real_pnnx()))
    source = graphs.write(tmp_path / "net.onnx", LAYERS.format("y = Sigmoid (x)"))
    done = cli(source, "--backend", "ncnn", "-o", out, status=1, fresh=True)
    assert message in done.stderr
    assert not out.exists()


def test_a_bundle_runs_with_neither_pnnx_nor_torch(bundle, pnnx, site):
    pnnx(None)
    (site / "torch.py").write_text("raise ImportError('no torch here')")
    (found,) = cli_json("run", bundle.path, PHOTOS[0], fresh=True)
    assert len(found["detections"]) == len(graphport.load(bundle)(PHOTOS[0]).scores) > 0
