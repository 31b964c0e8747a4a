"""The backends whose devices are not here: Qualcomm's, Rockchip's and Apple's."""

import platform
import sys

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import graphport
from graphport.plugin import Artifact, Axis, Extent, RequestError
from graphport_onnx_to_torch.program import export_batched
from support import PHOTOS, graphs, recipe, reduced
from support.clients import assert_same_results, run_python
from support.devices import needs
from support.running import cli, cli_json, run_onnx

CLASSIFIER = {
    "task": "classification",
    "preprocess": {"size": 32, "mean": (90, 128, 150), "std": 64},
}
#: Rockchip's runtime for boards has no build for x86. This one knows what the toy model computes.
ON_A_BOARD = """
class RKNNLite:
    def load_rknn(self, path):
        return 0 if open(path, "rb").read(4) == b"RKNN" else -1
    def init_runtime(self):
        return 0
    def inference(self, inputs, data_format):
        assert data_format == ["nhwc"]
        return [{} * inputs[0].transpose(0, 3, 1, 2)]
    def release(self):
        pass
"""
DOUBLING = "net (float[1, 3, 4, 8] x) => (float[1, 3, 4, 8] y) { y = Add (x, x) }"


def classifier():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)
    return nn.Sequential(*layers).eval()


@needs("qnn")
def test_qnn_runs_its_compiled_file_and_is_not_timed(out):
    bundle = graphport.convert(classifier(), out, backend="qnn", **CLASSIFIER)
    assert (bundle.verified, bundle.manifest.precision) == (True, "fp16")
    assert [node.op_type for node in onnx.load(out / "qnn/model.qnn.onnx").graph.node] == [
        "EPContext"
    ]
    (budget,) = (check for check in bundle.manifest.checks if check.name == "budget")
    assert f"{bundle.manifest.budget.measurements[0].inputs} inputs" in budget.detail
    assert "cannot be timed" in cli("bench", out, status=3).stderr


@needs("qnn")
def test_qnns_client(out, tmp_path):
    graphport.convert(classifier(), out, backend="qnn", **CLASSIFIER)
    cli("client", out, "-o", tmp_path / "client")
    assert_same_results(run_python(tmp_path / "client", PHOTOS[:1]), out)


@needs("rknn")
@pytest.mark.long
def test_rknn_takes_equalized_channels(out, tmp_path):
    """Its compiler crashes on them as they are."""
    options = {"precision": "int8", "calibration_method": "equalized", "verify": False}
    images = reduced.crops(tmp_path / "photos", 8)
    graphport.convert("timm/resnet18.a1_in1k", out, backend="rknn", images=images, **options)
    assert (out / "rknn/model.rknn").stat().st_size < 15e6


@needs("rknn")
def test_rknns_verdict_says_that_the_file_was_not_run(out, tmp_path):
    bundle = graphport.convert(classifier(), out, backend="rknn", rknn_chip="rk3566", **CLASSIFIER)
    assert bundle.verdict == "Not verified: these checks were not run: fp16 saved file on rknn"
    settings = bundle.manifest.backends[0].built["settings"]
    assert (settings["target_platform"], settings["mean_values"]) == ("rk3566", [[90, 128, 150]])
    assert "saved file" in cli("verify", out, status=3).stdout
    exact = graphport.convert(classifier(), tmp_path / "exact", **CLASSIFIER)
    with graphport.load(bundle) as predict:
        wanted = graphport.load(exact)(PHOTOS[0]).scores
        assert predict(PHOTOS[0]).scores == pytest.approx(wanted, abs=2e-3)


@needs("rknn")
@pytest.mark.parametrize(("factor", "status"), [(2, 0), (3, 1)])
def test_on_a_board_the_saved_file_is_what_runs(factor, status, site, tmp_path, out):
    graphport.convert(graphs.write(tmp_path / "net.onnx", DOUBLING), out, backend="rknn")
    (site / "rknnlite").mkdir()
    (site / "rknnlite/api.py").write_text(ON_A_BOARD.format(factor))
    assert "saved file" not in cli("verify", out, status=status, fresh=True).stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((), "toolkit was not named"),
        (("--rknn-python", "nowhere/python"), "There is no Python at nowhere/python"),
        (("--rknn-python", sys.executable), "cannot import Rockchip's toolkit"),
    ],
)
def test_a_missing_toolkit_comes_with_the_next_step(flags, message, tmp_path, out, monkeypatch):
    monkeypatch.delenv("GRAPHPORT_RKNN_PYTHON", raising=False)
    source = graphs.write(tmp_path / "net.onnx", DOUBLING)
    done = cli(source, "--backend", "rknn", "-o", out, *flags, status=3, fresh=True)
    assert message in done.stderr
    assert "pip install rknn-toolkit2" in done.stderr
    assert not out.exists()


@needs("coreml")
@pytest.mark.parametrize(("precision", "batch"), [("fp32", "1..8"), ("fp16", 1)])
def test_core_ml_has_the_names_types_and_layers_of_the_graph(precision, batch, out):
    import coremltools

    options = {"backend": "coreml", "precision": precision, "batch": batch}
    bundle = graphport.convert(classifier(), out, **options, **CLASSIFIER)
    assert bundle.verified == (platform.system() == "Darwin")
    spec = coremltools.utils.load_spec(str(out / "coreml/model.mlpackage"))
    (image,), (scores,) = spec.description.input, spec.description.output
    assert (image.name, scores.name) == ("images", "scores")
    ranges = [(r.lowerBound, r.upperBound) for r in image.type.multiArrayType.shapeRange.sizeRanges]
    assert ranges[:1] == ([] if batch == 1 else [(1, 8)])
    (block,) = spec.mlProgram.functions["main"].block_specializations.values()
    (conv,) = (each for each in block.operations if each.type == "conv")
    kind = coremltools.proto.MIL_pb2.DataType.Name(conv.outputs[0].type.tensorType.dataType)
    assert kind == f"FLOAT{precision[2:]}"


@needs("coreml")
@pytest.mark.skipif(platform.system() == "Darwin", reason="a Mac runs it")
def test_core_ml_is_not_run_without_a_mac(tmp_path, out):
    made = cli_json(reduced.chain(tmp_path / "net.onnx"), "--backend", "coreml", "-o", out)
    assert made["verdict"].endswith("not run: results on coreml")
    assert "only on a Mac" in cli("verify", out, status=3).stderr


def batched(path, text):
    source = graphs.write(path, f"net (float[n, 3, 4, 4] x) => (y) {text}")
    onnx.save(onnx.shape_inference.infer_shapes(onnx.load(source)), source)
    axes = {"n": Axis(extent=Extent(1, 8), traced=2, others=())}
    return export_batched(Artifact(source, path.parent, axes=axes), "a test").module()


def test_the_program_for_a_varying_batch_takes_each_size(tmp_path):
    text = "<int64[3] s = {-1, 6, 8}> { a = Reshape (x, s) b = Softmax (a) y = Flatten (b) }"
    module = batched(tmp_path / "net.onnx", text)
    for size in (1, 5):
        x = np.random.default_rng(0).standard_normal((size, 3, 4, 4), np.float32)
        wanted = run_onnx(tmp_path / "net.onnx", x)["y"]
        assert recipe.error(module(torch.from_numpy(x))[0].numpy(), wanted) < 1e-5


def test_a_constant_that_follows_the_batch_is_refused(tmp_path):
    text = "{ s = Shape (x) ones = ConstantOfShape <value = float[1] {1}> (s) y = Add (x, ones) }"
    with pytest.raises(RequestError, match="Add with a batch that varies"):
        batched(tmp_path / "net.onnx", text)


BOARD = """
import onnxruntime

class RKNNLite:
    def load_rknn(self, path):
        open(path).close()

    def init_runtime(self):
        self.session = onnxruntime.InferenceSession({model!r})

    def inference(self, inputs, data_format):
        assert data_format == ["nhwc"]
        pixels = ((inputs[0] - {mean}) / {std}).astype("float32")
        return self.session.run(None, {{"images": pixels.transpose(0, 3, 1, 2)}})
"""


@needs("rknn")
def test_rknns_client_on_a_stand_in_for_the_board(site, tmp_path, out):
    bundle = graphport.convert(classifier(), out, backend="rknn", rknn_pixels=True, **CLASSIFIER)
    plain = graphport.convert(classifier(), tmp_path / "plain", **CLASSIFIER)
    cli("client", out, "-o", tmp_path / "client")
    rule = bundle.manifest.description["preprocess"]
    (site / "rknnlite").mkdir()
    board = BOARD.format(model=str(plain.model), mean=rule["mean"], std=rule["std"])
    (site / "rknnlite/api.py").write_text(board)
    assert_same_results(run_python(tmp_path / "client", PHOTOS[:1]), plain)
