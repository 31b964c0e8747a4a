"""A doubt changes the verdict or the exit status. It is never only a note."""

import json

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import graphport
from support import PHOTOS, graphs, reduced, scrfd
from support.running import cli, cli_json, run_onnx, statuses


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """Weights with no config."""
    torch.save(scrfd.state_dict(), path := tmp_path_factory.mktemp("bare") / "bare.pth")
    return path


def test_a_guess_is_refused_with_its_value(bare, out):
    error = cli_json("--size", 96, bare, "-o", out, status=2)["error"]
    assert "normalisation: mean (127.5, 127.5, 127.5), std (128, 128, 128), RGB" in error["cause"]
    assert "--config" in error["fix"]
    assert "--accept-assumptions" in error["fix"]
    assert not out.exists()
    with pytest.raises(graphport.RequestError, match="The guesses are"):
        graphport.write_dataset(bare, out, format="vacc-npz", images=PHOTOS[0])


def test_an_accepted_guess_stays_in_every_verdict(bare, out, tmp_path):
    assumed = "Assumed, and not checked: network: sigmoid scores; normalisation: mean (127.5"
    assert assumed in cli(bare, "--size", 96, "--accept-assumptions", "-o", out).stdout
    again = graphport.convert(out, tmp_path / "again", outputs="decoded")
    assert again.verified
    assert [each.setting for each in again.manifest.assumptions] == ["network", "normalisation"]
    assert assumed in again.verdict
    assert assumed in again.file("report.html").read_text(encoding="utf-8")
    assert assumed in cli_json("verify", again.path)["verdict"]
    assert assumed in cli("triton", again.path, "-o", tmp_path / "models").stderr


def test_a_stated_setting_is_no_guess(bare, out, tmp_path):
    (config := tmp_path / "model.py").write_text(scrfd.config_text(scrfd.model_config()))
    assert not graphport.convert(bare, out, size=96, config=config).manifest.assumptions
    config.write_text(f"model = {scrfd.model_config()}")
    with pytest.raises(graphport.RequestError, match="normalisation: mean"):
        graphport.convert(bare, out, size=96, config=config)


class RedFinder(nn.Module):
    """It finds something only in pure red, which no shipped photo has."""

    def forward(self, images):
        redness = (images[:, 0] - images[:, 1] - images[:, 2]).mean((1, 2))[:, None, None]
        boxes = torch.tensor([[[2.0, 2, 20, 20], [3, 2, 20, 20]]]) + redness
        return boxes, (20 * redness - torch.tensor([[[15.0], [16]]])).sigmoid()


RED = {"task": "detection", "preprocess": {"size": 32, "mean": (0, 0, 0), "std": (255,) * 3}}


def test_a_detector_that_finds_nothing_needs_images_with_its_objects(out, tmp_path):
    with pytest.raises(graphport.VerificationError, match="source finds nothing") as caught:
        graphport.convert(RedFinder(), out, **RED)
    assert "--images" in caught.value.fix
    assert not out.exists()
    (red := tmp_path / "red.ppm").write_bytes(b"P6 8 8 255\n" + b"\xff\0\0" * 64)
    bundle = graphport.convert(RedFinder(), out, images=red, **RED)
    assert bundle.verified
    # The bundle does not keep that image, so its own empty results make no check.
    checks = cli_json("verify", out)["checks"]
    assert {check["name"] for check in checks} >= {"selection", "network"}
    assert "results" not in {check["name"] for check in checks}


def test_a_graph_with_no_threshold_is_checked_without_one(out):
    bundle = graphport.convert(RedFinder(), out, outputs="decoded", **RED)
    assert bundle.verified
    assert statuses(bundle)["selection"] == "passed"
    assert "results" not in statuses(bundle)


@pytest.mark.usefixtures("lab")
def test_what_cannot_run_here_is_named_and_verify_exits_with_3(plain, out, monkeypatch):
    monkeypatch.setenv("LAB_LACKS", "card")
    done = cli(plain, "--backend", "onnxruntime", "--backend", "card", "-o", out)
    assert "Not verified: these checks were not run: results on card" in done.stdout
    assert "results on card" in cli("verify", out, status=3).stderr
    assert cli_json("verify", out, "--backend", "onnxruntime")["verified"]
    monkeypatch.delenv("LAB_LACKS")
    assert cli_json("verify", out)["verified"]


def test_an_output_of_only_nan_fails_beside_a_good_one(out):
    class Half(nn.Module):
        def forward(self, x):
            return x * 2, (x * 0 - 1).sqrt()

    with pytest.raises(graphport.VerificationError, match="only NaN for output_1"):
        graphport.convert(Half(), out, example_inputs=torch.rand(1, 8))


@pytest.mark.usefixtures("lab")
def test_tiny_outputs_have_a_relative_limit(out):
    class Tiny(nn.Sequential):
        def forward(self, images):
            return nn.functional.silu(super().forward(images)) * 1e-9

    module, example = Tiny(nn.Conv2d(3, 4, 3)), torch.rand(1, 3, 16, 16)
    assert graphport.convert(module, out, example_inputs=example).verified
    with pytest.raises(graphport.VerificationError, match="is off by"):
        graphport.convert(module, out, example_inputs=example, fault="changed_weight")


def test_tiny_probabilities_may_be_approximated(out):
    class Unlikely(nn.Conv2d):
        def forward(self, images):
            return (super().forward(images) - 17).sigmoid()

    assert graphport.convert(Unlikely(3, 4, 3), out, example_inputs=torch.rand(1, 3, 8, 8)).verified


@pytest.fixture
def half(tmp_path):
    text = "g (float16[1,3,32,32] x) => (float16[1,8,28,28] y) { a = Conv(x, k1) s = Sigmoid(a)"
    model = onnx.load(
        graphs.write(path := tmp_path / "half.onnx", text + " b = Mul(a, s) y = Conv(b, k2) }")
    )
    for name, shape in {"k1": (8, 3, 3, 3), "k2": (8, 8, 3, 3)}.items():
        weights = reduced.noise(*shape).astype(np.float16)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    onnx.save(model, path)
    return path


def test_a_float16_file_is_called_and_checked_as_that(half, out, tmp_path):
    done = cli(half, "--backend", "onnxruntime", "--backend", "openvino", "-o", out)
    assert "fp16, opset" in done.stdout
    assert "fp32" not in done.stdout
    assert cli_json("verify", out)["verified"]
    assert graphport.convert(out, tmp_path / "again").manifest.precision == "fp16"
    with pytest.raises(graphport.RequestError, match="computes in fp16, and cannot be converted"):
        graphport.convert(half, out, precision="fp32")


def test_a_reduced_bundle_as_the_source_asks_for_the_precision(out, tmp_path):
    images = reduced.arrays(tmp_path / "arrays", x=(1, 8, 12, 12))
    small = graphport.convert(
        reduced.chain(tmp_path / "chain.onnx"), out, precision="int8", images=images
    )
    with pytest.raises(graphport.RequestError, match="precision must be named"):
        graphport.convert(small, tmp_path / "again")
    assert graphport.convert(small, tmp_path / "again", precision="fp32").verified
    assert graphport.convert(small.model, tmp_path / "file").manifest.precision == "int8"


def test_a_simplification_that_breaks_the_graph_is_left_out(out, tmp_path):
    """A width that goes through int32, after a convolution that pads only the width."""
    constants = " ".join(
        f"{name} = Constant <value = {kind}[1] {{{value}}}> ()"
        for name, kind, value in [
            *((f"n{n}", "int64", n) for n in range(5)),
            *((f"m{n}", "int32", n) for n in (0, 1, 4)),
            ("rest", "int64", -1),
        ]
    )
    text = f"""g (float[N,3,H,W] x) => (float[N,1,W,8] y) {{ {constants}
        row = ReduceMean <axes = [2]> (x)
        f = Conv <kernel_shape = [1, 3], pads = [0, 1, 0, 1]> (row, k)
        shape = Shape (f)
        narrow = Cast <to = 6> (shape)
        last = Slice (narrow, n3, n4, n0, n1)
        width = Cast <to = 7> (last)
        n = Cast <to = 7> (m0)
        h = Cast <to = 7> (m1)
        c = Cast <to = 7> (m4)
        target = Concat <axis = 0> (n, h, width, c)
        again = Shape (f)
        lead = Slice (again, n0, n2, n0)
        rows = Concat <axis = 0> (lead, rest)
        flat = Reshape (f, rows)
        tokens = Transpose <perm = [0, 2, 1]> (flat)
        mixed = Relu (tokens)
        back = Reshape (mixed, target)
        skip = Transpose <perm = [0, 2, 3, 1]> (f)
        y = Concat <axis = 3> (skip, back) }}"""
    source = reduced.write(tmp_path / "line.onnx", text, 12, k=reduced.noise(4, 3, 1, 3))
    x = np.random.default_rng(0).random((3, 3, 8, 40), np.float32)
    for verify in (True, False):
        bundle = graphport.convert(source, out, size="8x40", verify=verify)
        np.testing.assert_allclose(
            run_onnx(bundle.model, x)["y"], run_onnx(source, x)["y"], atol=1e-5
        )


@pytest.mark.usefixtures("lab")
def test_any_pass_whose_graph_does_not_load_is_left_out(out):
    bundle = graphport.convert("toy:plain", out, fault="unloadable", verify=False)
    assert "pass: fault" not in bundle.manifest.steps
    assert any("pass fault makes a graph that does not load" in n for n in bundle.manifest.notes)
    assert cli_json("verify", out)["verified"]


def test_a_crowd_that_reaches_the_cap_on_candidates_is_reported(checkpoint, out):
    def notes(**options):
        bundle = graphport.convert(checkpoint, out, size=96, score_threshold=0.01, **options)
        return json.dumps(bundle.manifest.notes)

    assert "more than 5 candidates" in notes(max_candidates=5)
    assert "candidates over the score threshold" not in notes(max_candidates=1000)
