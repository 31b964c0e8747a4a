"""A model with a large input is verified mostly at a small size, and still at its own."""

import math

import pytest
import torch
from torch import nn

import graphport
from support import graphs
from support.running import cli

PLUGIN = """
import onnxruntime
from graphport.plugin import *
GRAPHPORT_API = 1
FED = []

class Fault(Options):
    wrong_from: int = option(10**9, "The number of pixels from which the outputs are wrong.")

class Runner:
    def __init__(self, artifact, request):
        self.session = onnxruntime.InferenceSession(artifact.model)
        self.wrong_from = request.read(Fault).wrong_from
    def run(self, feeds):
        FED.append(size := feeds["images"].shape[2:])
        gain = 1.02 if size[0] * size[1] >= self.wrong_from else 1
        names = [output.name for output in self.session.get_outputs()]
        return {name: gain * each for name, each in zip(names, self.session.run(None, feeds))}
    def close(self):
        pass

@hookimpl
def graphport_backends():
    able = lambda request: Availability()
    yield Backend(name="watched", summary="", options=(Fault,), availability=able, open=Runner)
"""
SIDE = 800
OPTIONS = {
    "task": "classification",
    "preprocess": {"size": SIDE, "mean": (120,) * 3, "std": (60,) * 3},
    "backend": "watched",
}


@pytest.fixture
def fed(install, site):
    install("watching", source=PLUGIN)
    return __import__(f"watching_{site.name}").FED


def classifier():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 16, 16), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers).eval()


def test_few_cases_have_the_full_size(fed, out):
    assert graphport.convert(classifier(), out, size="dynamic", **OPTIONS).verified
    assert (SIDE, SIDE) in fed
    assert sum(map(math.prod, fed)) < 0.5 * len(fed) * SIDE**2


def test_a_fault_that_shows_only_at_the_full_size_is_found(fed, out):
    with pytest.raises(graphport.VerificationError, match=f"at {SIDE}x{SIDE}"):
        graphport.convert(classifier(), out, size="dynamic", wrong_from=SIDE**2, **OPTIONS)


def test_the_failed_check_is_told_before_a_search_that_would_not_fit(fed, tmp_path, out):
    # 300 maps of 8 MiB each, of which a runtime holds two at a time.
    steps = "\n".join(f"t{n + 1} = Neg (t{n})" for n in range(300))
    kind = "float[1, 2, 1024, 1024]"
    text = f"g ({kind} images) => ({kind} t300) {{ t0 = Abs (images) {steps} }}"
    source = graphs.write(tmp_path / "deep.onnx", text)
    flags = ("--backend", "watched", "--wrong-from", 1, "--no-simplify")
    told, _, error = cli(source, "-o", out, *flags, status=1).stderr.partition("locate ...")
    assert "note: The outputs check failed on watched" in told
    assert "The outputs check failed on watched" in error
    assert "The inner tensors would take 2.3 GiB" in error
