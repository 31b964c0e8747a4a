"""Any torch.nn.Module, as a source."""

from dataclasses import dataclass

import cv2
import numpy as np
import pytest
import torch
from torch import nn

import graphport
from support import PHOTOS
from support.running import cli_json, declared, run_onnx

NORMAL = {"mean": (120, 110, 100), "std": (50, 60, 70)}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@dataclass
class Answer:
    states: torch.Tensor
    extras: dict
    unused: None = None


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.drop = nn.Embedding(5000, 4), nn.Dropout(0.5)

    def forward(self, tokens, sides, mask=None, gain=1):
        states = self.drop(self.words(tokens)) * mask[..., None] * gain + sides[0] - sides[1]
        return Answer(states, {"best": states.argmax(2), "mask": ~mask})


def classifier():
    layers = nn.Conv2d(3, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)
    return nn.Sequential(*layers).eval()


@pytest.mark.parametrize(
    "exporter", ["torchscript", pytest.param("dynamo", marks=pytest.mark.long)]
)
def test_nested_tensors_of_any_type_go_in_and_come_out(exporter, out):
    module, tokens = Text(), torch.tensor([[4321, 17, 99, 1234, 7, 8]])
    sides = [torch.rand(4), torch.rand(())]
    example = {"tokens": tokens, "sides": sides, "mask": tokens > 20, "gain": 3}
    axes = {"tokens": {1: "length"}, "mask": {1: "length"}}
    bundle = graphport.convert(
        module, out, example_inputs=example, batch="1..4", dynamic_axes=axes, exporter=exporter
    )
    assert bundle.verified
    free = ["batch", "length"]
    assert declared(bundle.model) == {
        "tokens": free,
        "sides_0": [4],
        "sides_1": [],
        "mask": free,
        "states": [*free, 4],
        "extras_best": free,
        "extras_mask": free,
    }
    assert module.training
    assert any("gain" in note for note in bundle.manifest.notes)
    others = torch.randint(5000, (3, 9))
    wanted = module.eval()(others, sides, others > 999, gain=3).states.detach()
    found = run_onnx(bundle.model, *(each.numpy() for each in (others, *sides, others > 999)))
    np.testing.assert_allclose(found["states"], wanted, atol=1e-5)
    with np.load(out / "source/results.npz") as stored:
        assert not any(np.array_equal(stored[key], tokens) for key in stored)


def test_the_bundle_is_like_any_other(out, tmp_path):
    example = torch.rand(1, 3, 40, 56)
    names = {"input_names": "pixels", "output_names": ["logits"]}
    graphport.convert(classifier(), out, example_inputs=example, size="dynamic", **names)
    assert declared(out / "model.onnx") == {"pixels": [1, 3, "height", "width"], "logits": [1, 3]}
    assert cli_json("verify", out)["verified"]
    assert graphport.convert(out, tmp_path / "half", precision="fp16", size=64).verified


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "wrap",
    [
        torch.jit.script,
        nn.DataParallel,
        lambda module: module.half(),
        lambda module: nn.Sequential(nn.ReLU(inplace=True), module),
        lambda module: nn.Sequential(nn.utils.weight_norm(module[0]), module[1:]),
    ],
)
def test_modules_as_people_have_them(wrap, out):
    example = torch.randn(2, 3, 8, 8)
    before = example.clone()
    assert graphport.convert(wrap(classifier()), out, example_inputs=example).verified
    assert torch.equal(example, before)


def test_a_branch_that_tracing_bakes_in_fails(out):
    class Branching(nn.Module):
        def forward(self, x):
            return x * 2 if x.sum() > 0 else x * 3

    with pytest.raises(graphport.VerificationError, match=r"test_modules.py, line .*\n.*x.sum"):
        graphport.convert(Branching(), out, example_inputs=torch.ones(1, 4))


def test_a_named_classifier_runs_and_is_scored(out, tmp_path):
    module, names = classifier(), ["a", "b", "c"]
    preprocess = {"size": (32, 48), **NORMAL}
    graphport.convert(module, out, task="classification", preprocess=preprocess, labels=names)
    rgb = cv2.resize(cv2.imread(str(PHOTOS[0])), (48, 32))[..., ::-1]
    tensor = torch.tensor((rgb - NORMAL["mean"]) / NORMAL["std"]).float().permute(2, 0, 1)
    wanted = module(tensor[None]).softmax(1)[0]
    best = cli_json("run", out, PHOTOS[0])[0]["classes"][0]
    assert best["name"] == names[wanted.argmax()]
    assert best["score"] == pytest.approx(wanted.max().item(), abs=1e-5)
    (table := tmp_path / "labels.csv").write_text(f"{PHOTOS[0].name},{best['name']}")
    assert (
        cli_json("eval", out, "--images", PHOTOS[0].parent, "--annotations", table)["top1"] == 100
    )


def test_a_named_segmenter_and_detector_give_results_in_the_images_pixels(out):
    class Detector(nn.Module):
        def forward(self, images):
            boxes = torch.tensor([[[0, 0, 16, 8], [1, 0, 16, 8], [16, 16, 32, 32.0]]])
            shift = images.mean((1, 2, 3))[:, None, None] / 100
            return boxes + shift, torch.tensor([[[0.9, 0], [0.8, 0], [0, 0.7]]]) + shift

    image, given = np.full((64, 128, 3), 110, np.uint8), {"size": 32, **NORMAL}
    bundle = graphport.convert(Detector(), out, task="detection", preprocess=given)
    found = graphport.load(bundle)(image)
    assert bundle.verified
    np.testing.assert_allclose(found.boxes, [[0, 0, 64, 16], [64, 32, 128, 64]], atol=0.01)
    assert found.labels.tolist() == [0, 1]
    with pytest.raises(graphport.RequestError, match="have no angle"):
        graphport.convert(Detector(), out, task="rotated-detection", preprocess=given)
    bundle = graphport.convert(nn.Conv2d(3, 5, 1), out, task="segmentation", preprocess=given)
    assert bundle.verified
    assert graphport.load(bundle)(image).mask.shape == (64, 128)


class Noisy(nn.Module):
    def forward(self, x):
        return x + torch.rand_like(x)


class Counting(nn.Module):
    def forward(self, x):
        return x, 3


X = torch.ones(1, 3, 8, 8)
TASK = {"task": "classification", "example_inputs": X, "preprocess": NORMAL}


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (classifier, {}, "needs example_inputs"),
        (classifier, {"example_inputs": "a.jpg"}, "holds no tensor"),
        (classifier, {"example_inputs": torch.ones(2)}, "cannot be called with"),
        (classifier, {"example_inputs": X, "input_names": ["a", "b"]}, "a name for each"),
        (classifier, {"example_inputs": X, "dynamic_axes": {"x": {0: "n"}}}, "input float32"),
        (classifier, {"example_inputs": X, "labels": ["a"]}, "labels does not apply"),
        (classifier, TASK | {"labels": ["a"]}, "1 labels, and the model has 3"),
        (classifier, TASK | {"task": "detection"}, "must return boxes"),
        (classifier, TASK | {"task": "one-stage-pose"}, "cannot be given the task"),
        (classifier, TASK | {"task": "tensors"}, "cannot be given the task"),
        (classifier, TASK | {"preprocess": {"mean": (0, 0, 0)}}, "preprocess.std"),
        (classifier, TASK | {"preprocess": NORMAL | {"std": (0.2,) * 3}}, "by 255"),
        (Noisy, {"example_inputs": X}, "other results each time"),
        (Counting, {"example_inputs": X}, "returns int"),
        (dict, {}, "No installed loader knows dict"),
    ],
)
def test_bad_input_is_refused(make, options, message, out):
    with pytest.raises(graphport.RequestError, match=message):
        graphport.convert(make(), out, **options)
    assert not out.exists()


class Averaging(nn.Module):
    def forward(self, x):
        pooled = nn.functional.adaptive_avg_pool2d(x, 1)
        return pooled, x.mean((2, 3), keepdim=True) + 1, x.mean((-1, -2))


@pytest.mark.parametrize("opset", [17, 18])
def test_the_mean_of_a_large_even_map_keeps_its_precision(opset, out):
    levels = torch.linspace(1.1, 1.9, 8).reshape(1, 8, 1, 1)
    even = levels.repeat(1, 1, 160, 160)
    bundle = graphport.convert(Averaging(), out, example_inputs=even, opset=opset, verify=False)
    found = run_onnx(bundle.model, even.numpy()).values()
    for each, wanted in zip(found, (levels, levels + 1, levels[:, :, 0, 0]), strict=True):
        np.testing.assert_allclose(each, wanted, rtol=3e-6)
        assert each.shape == wanted.shape
