"""The image task of docs/extend/new-task.md, installed as an outsider's plugin."""

import sys

import cv2
import numpy as np
import pytest
import torch

import graphport
from manual.pages import blocks
from support.running import cli, cli_json, declared, statuses

# The source's depth is twice the mean of the colours. A name other than "right" plants a fault.
LOADER = """
from graphport.plugin import Claim, Loader, Model
from graphport_vision import MapsTrace, Preprocess


def load(source, request):
    import cv2, numpy, onnx.parser
    from depth_task import Depth, DepthModel

    fault = source.text.removeprefix("depth:")
    network = onnx.parser.parse_model(f'''<ir_version: 8, opset_import: ["" : 17]>
        g (float[batch, 3, height, width] images) => (float[batch, 1, height, width] depth) {{
            depth = {"ReduceMax" if fault == "network" else "ReduceMean"} <axes = [1]> (images)
        }}''')

    def reference(image, canvas):
        planes = cv2.resize(image, canvas.size[::-1]).transpose(2, 0, 1)[None] / numpy.float32(255)
        depth = planes.mean(1, keepdims=True)
        metres = cv2.resize(2 * depth[0, 0], image.shape[1::-1])
        return MapsTrace(planes, {"depth": depth}, Depth(metres))

    order = "RGB" if fault == "preprocess" else "BGR"
    rule = Preprocess(
        size=(64, 64), resize="stretch", color_order=order, mean=(0,) * 3, std=(255,) * 3
    )
    described = DepthModel(preprocess=rule, metres_per_unit=2.1 if fault == "results" else 2)
    return Model(
        name="depth",
        task="depth",
        framework="onnx",
        network=network,
        outputs=("depth",),
        description=described.as_json(),
        reference=reference,
    )


@hookimpl
def graphport_loaders():
    claim = lambda source: Claim.SPECIFIC if source.text.startswith("depth:") else Claim.NONE
    yield Loader(name="depth", summary="a toy", claim=claim, load=load)
"""
FACES = """
from graphport.plugin import Task, find_record, hookimpl
from graphport_vision import image_task

GRAPHPORT_API = 1


def plan(*arguments):
    return find_record(Task, "detection").plan(*arguments)


def adapter(*arguments):
    return find_record(Task, "detection").adapter(*arguments)


@hookimpl
def graphport_tasks():
    code = {name: f"{__name__}:{name}" for name in ("plan", "adapter")}
    yield image_task("faces", "boxes", description="graphport_vision:Detector", **code)
"""


@pytest.fixture(autouse=True)
def plugin(install, site):
    entry_point, task = blocks("new-task", "python")
    (site / "depth_task.py").write_text(task)
    install("depth", source=entry_point + LOADER)
    yield
    sys.modules.pop("depth_task", None)


@pytest.fixture
def halves(tmp_path):
    """Black on the left, and a fifth of white on the right."""
    image = np.zeros((40, 100, 3), np.uint8)
    image[:, 50:] = 51
    cv2.imwrite(str(tmp_path / "halves.png"), image)
    return tmp_path / "halves.png"


def test_it_converts_verifies_and_runs(halves, out, tmp_path):
    cli("depth:right", "-o", out, "--size", "48x96", "--images", halves, "--embed-preprocess")
    bundle = graphport.Bundle(out)
    assert declared(bundle.model)["images"] == [1, 48, 96, 3]
    assert {statuses(bundle)[step] for step in ("preprocess", "network", "results")} == {"passed"}
    assert cli_json("verify", out)["verified"]

    (found,) = cli_json("run", out, halves, "--draw", tmp_path / "drawn")
    assert np.shape(found["metres"]) == (40, 100)
    np.testing.assert_allclose(np.array(found["metres"])[:, [5, 95]], [[0, 0.4]] * 40, atol=1e-5)
    assert cv2.imread(str(tmp_path / "drawn/halves.png"))[20, [5, 95], 0].tolist() == [0, 255]


@pytest.mark.parametrize("step", ["preprocess", "network", "results"])
def test_a_wrong_model_is_refused(step, out):
    with pytest.raises(graphport.VerificationError, match=f"{step} check failed"):
        graphport.convert(f"depth:{step}", out)
    assert not out.exists()


def test_a_module_can_be_given_it(halves, out):
    module = torch.nn.Conv2d(3, 1, 1, bias=False)
    torch.nn.init.ones_(module.weight)
    given = {"task": "depth", "preprocess": {"size": 32, "mean": (0,) * 3, "std": (255,) * 3}}
    bundle = graphport.convert(module, out, task_settings={"metres_per_unit": 10}, **given)
    assert bundle.verified
    np.testing.assert_allclose(graphport.load(bundle)(halves).metres[20, [5, 95]], [0, 6], 1e-5)
    with pytest.raises(graphport.RequestError, match=r"must return depth \[B, 1, h, w\]"):
        graphport.convert(torch.nn.Conv2d(3, 2, 1), out, **given)


def test_a_detector_of_another_task_gets_decoding_and_nms(install, halves, out):
    class TwoAlike(torch.nn.Module):
        def forward(self, images):
            shift = images.mean((1, 2, 3))[:, None, None] / 100
            boxes = torch.tensor([[[0, 0, 16, 8], [1, 0, 16, 8.0]]])
            return boxes + shift, torch.tensor([[[0.9], [0.8]]]) + shift

    install("faces", source=FACES)
    preprocess = {"size": 32, "mean": (0,) * 3, "std": (255,) * 3}
    bundle = graphport.convert(TwoAlike(), out, task="faces", preprocess=preprocess)
    assert list(declared(bundle.model)) == ["images", "num_dets", "boxes", "scores", "labels"]
    np.testing.assert_allclose(graphport.load(bundle)(halves).scores, [0.901], atol=1e-4)
