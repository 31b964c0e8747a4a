"""A fault that is planted in one layer is reported at that layer, and can be kept."""

from collections import OrderedDict

import pytest
import torch
from torch import nn

import graphport
from support import PHOTOS
from support.running import cli, cli_json, contents

PLUGIN = """
import copy
import onnx, onnxruntime
from graphport.plugin import *
GRAPHPORT_API = 1

class Where(Options):
    spoil: str = option("", "The stage and the node.")

def spoilt(graph, request, stage):
    asked, _, name = request.read(Where).spoil.partition(":")
    if asked != stage:
        return graph
    graph = copy.deepcopy(graph)
    weight = next(node.input[1] for node in graph.graph.node if name in node.name)
    tensor = next(each for each in graph.graph.initializer if each.name == weight)
    values = onnx.numpy_helper.to_array(tensor) * 1.02
    tensor.CopyFrom(onnx.numpy_helper.from_array(values, weight))
    return graph

class Runner:
    def __init__(self, artifact, request):
        graph = spoilt(onnx.load(artifact.model), request, "backend")
        self.session = onnxruntime.InferenceSession(graph.SerializeToString())
    def run(self, feeds):
        names = [output.name for output in self.session.get_outputs()]
        return dict(zip(names, self.session.run(None, feeds)))
    def close(self):
        pass

@hookimpl
def graphport_passes():
    for scope in ("network", "graph"):
        run = lambda graph, conversion, scope=scope: spoilt(graph, conversion.request, scope)
        yield Pass(name=f"bad-{scope}", summary="", options=(Where,), scope=scope, run=run)

@hookimpl
def graphport_backends():
    yield Backend(name="bad", summary="", availability=lambda _: Availability(), open=Runner)
"""
IMAGES = {
    "task": "classification",
    "preprocess": {"size": 16, "mean": (120,) * 3, "std": (60,) * 3},
}


class ExportsWrongly(nn.Module):
    def forward(self, x):
        return x * 1.02 if torch.onnx.is_in_onnx_export() else x


class Swish(nn.Module):
    def forward(self, x):
        return nn.functional.hardswish(x) if torch.onnx.is_in_onnx_export() else x * x.sigmoid()


class Block(nn.Module):
    def __init__(self, wrong=None):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4)
        self.norm.running_var += 1
        self.gate = ExportsWrongly() if wrong == "layer" else nn.Identity()
        self.act, self.wrong = nn.ReLU(inplace=True), wrong
        if wrong == "activation":
            self.act = Swish()

    def forward(self, x):
        y = self.gate(self.norm(self.conv(x)))
        return self.act(y - x if self.wrong == "code" and torch.onnx.is_in_onnx_export() else y + x)


def network(place=None, wrong=None):
    torch.manual_seed(0)
    blocks = {f"block{n}": Block(wrong if n == place else None) for n in range(3)}
    end = {"pool": nn.AdaptiveAvgPool2d(1), "rows": nn.Flatten(), "head": nn.Linear(4, 3)}
    return nn.Sequential(OrderedDict(stem=nn.Conv2d(3, 4, 1), **blocks, **end)).eval()


@pytest.fixture
def spoiler(install):
    install("spoiler", source=PLUGIN)


@pytest.mark.parametrize(
    ("place", "wrong", "expected"),
    [
        (0, "layer", "layer 'block0.gate' (ExportsWrongly), whose output is off by 2.0e-02"),
        (2, "activation", "layer 'block2.act' (Swish)"),
        (1, "code", "the code that makes the input of layer 'block1.act'"),
    ],
)
def test_a_layer_that_exports_wrongly(place, wrong, expected, out):
    with pytest.raises(graphport.VerificationError) as caught:
        graphport.convert(network(place, wrong), out, **IMAGES)
    assert f"first diverge in export (torchscript), at {expected}" in caught.value.cause


@pytest.mark.parametrize("block", ["block0", "block2"])
@pytest.mark.parametrize(
    ("stage", "options", "where"),
    [
        ("network", {}, r"pass \(bad-network\)"),
        ("graph", {"embed_preprocess": True}, r"pass \(bad-graph\)"),
        ("backend", {"backend": "bad", "batch": "1..2"}, "the backend bad"),
    ],
)
def test_a_later_stage_that_spoils_a_layer(stage, options, where, block, spoiler, out):
    node = f"{block}/conv/Conv"
    with pytest.raises(
        graphport.VerificationError, match=f"diverge in {where}, at node '[^']*{node}'"
    ):
        graphport.convert(network(), out, spoil=f"{stage}:{node}", **IMAGES, **options)
    assert not list(out.parent.iterdir())


def test_an_onnx_source_is_followed_too(spoiler, tmp_path, out):
    file = graphport.convert(network(), tmp_path / "good", **IMAGES).model
    with pytest.raises(graphport.VerificationError, match=r"bad-network\), at node.*block1/conv"):
        graphport.convert(file, out, spoil="network:block1/conv/Conv")


def test_failed_work_is_kept_aside_and_marked(spoiler, tmp_path, out):
    good = contents(graphport.convert(network(), out, **IMAGES).path)
    for precision in ("fp16", "fp32"):
        with pytest.raises(graphport.VerificationError, match=r"failed work is in .*out-failed"):
            graphport.convert(
                network(1, "layer"), out, keep_failed=True, precision=precision, **IMAGES
            )
        kept = graphport.Bundle(tmp_path / "out-failed")
        assert (kept.failed, kept.verified, kept.manifest.precision) == (True, False, "fp32")
    assert contents(out) == good
    assert "block1.gate" in kept.file("FAILED.txt").read_text()
    assert "Verification FAILED" in kept.file("report.html").read_text()
    assert "FAILED" in cli("run", kept.path, PHOTOS[0]).stderr
    assert not cli_json("verify", kept.path, status=1)["verified"]
    assert "failed verification" in cli("triton", kept.path, "-o", tmp_path / "r", status=2).stderr
    with pytest.raises(graphport.RequestError, match="cannot be a source"):
        graphport.convert(kept.path, tmp_path / "laundered", verify=False)
