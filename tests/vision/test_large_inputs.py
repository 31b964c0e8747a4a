"""A model with a large input is verified mostly at a small size, and still at its own."""

import math

import pytest
import torch
from PIL import Image
from torch import nn

import graphport
from support import PHOTOS, graphs
from support.running import cli

PLUGIN = """
import onnxruntime
from graphport.plugin import *
GRAPHPORT_API = 1
FED = []

class Fault(Options):
    longest: int = option(10**9, "The longest side at which the outputs are right.")
    wrong_from: int = option(10**9, "The number of pixels from which the outputs are wrong.")

class Runner:
    def __init__(self, artifact, request):
        self.session = onnxruntime.InferenceSession(artifact.model)
        self.fault = request.read(Fault)
    def run(self, feeds):
        FED.append(feeds["images"].shape)
        size, fault = FED[-1][2:], self.fault
        gain = 1.02 if size[0] * size[1] >= fault.wrong_from or max(size) > fault.longest else 1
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
    assert (1, 3, SIDE, SIDE) in fed
    assert sum(map(math.prod, fed)) < 0.4 * len(fed) * 3 * SIDE**2


def test_a_fault_that_shows_only_at_the_full_size_is_found(fed, out):
    with pytest.raises(graphport.VerificationError, match=f"at {SIDE}x{SIDE}"):
        graphport.convert(classifier(), out, size="dynamic", wrong_from=SIDE**2, **OPTIONS)


def test_a_fault_that_shows_only_beyond_the_full_size_is_found(fed, out):
    with pytest.raises(graphport.VerificationError, match="mosaic at"):
        graphport.convert(classifier(), out, size="dynamic", longest=SIDE, **OPTIONS)


def test_the_source_runs_at_the_full_size_once(out):
    seen = []

    class Watching(nn.Module):
        def forward(self, images):
            if not torch.jit.is_tracing():
                seen.append(images.numel())
            return images

    module = nn.Sequential(Watching(), classifier()).eval()
    options = OPTIONS | {"backend": "onnxruntime", "example_inputs": torch.rand(1, 3, 64, 64)}
    assert graphport.convert(module, out, size="dynamic", **options).verified
    assert [count for count in seen if count > SIDE**2] == [3 * SIDE**2]


def test_batches_of_large_images_of_the_user_are_not_tried(fed, tmp_path, out):
    for number, photo in enumerate(PHOTOS * 2):
        Image.open(photo).rotate(number).save(tmp_path / f"{number}.jpg")
    options = OPTIONS | {"preprocess": OPTIONS["preprocess"] | {"size": 1024}}
    graphport.convert(
        classifier(), out, size="dynamic", batch="dynamic", images=tmp_path, **options
    )
    assert {shape[0] for shape in fed if shape[2:] == (1024, 1024)} == {1}
    assert {shape[0] for shape in fed} == {1, 3, 5}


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
