"""What a third party can add with the public API alone."""

import os
import venv
import zipfile

import numpy as np
import onnx
import pytest

import graphport
from graphport.plugin import Backend, load_plugins
from support import PHOTOS, graphs, reduced
from support.running import cli, cli_json, operators


@pytest.fixture
def outside(site, register_plugin):
    register_plugin("outside", "kit.outside_plugin")


@pytest.fixture
def chain(outside, tmp_path):
    return reduced.chain(tmp_path / "chain.onnx")


@pytest.fixture
def inputs(tmp_path):
    return reduced.arrays(tmp_path / "inputs", count=15, x=(1, 8, 12, 12))


def test_a_registered_plugin_is_found_here_and_by_commands(outside):
    assert "traced" in [backend.name for backend in load_plugins().all(Backend)]
    assert {"name": "outside", "status": "ok"}.items() <= next(
        each for each in cli_json("plugins") if each["name"] == "outside"
    ).items()


def test_a_registered_plugin_is_gone_in_the_next_test():
    assert "outside" not in [plugin.name for plugin in load_plugins().plugins]


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_a_backend_starts_from_pytorch_and_the_host_finishes_its_outputs(outside, checkpoint, out):
    options = {"size": 96, "max_detections": 100}
    bundle = graphport.convert(checkpoint, out, backend="traced", **options)
    assert bundle.verdict == "Verified against the source, on onnxruntime and traced"
    assert "NonMaxSuppression" not in operators(bundle.model)
    usual = graphport.convert(checkpoint, out.with_name("usual"), **options)
    found, expected = (graphport.load(each)(PHOTOS[0]) for each in (bundle, usual))
    assert len(expected.scores)
    np.testing.assert_allclose(found.boxes, expected.boxes, atol=0.01)
    with pytest.raises(graphport.VerificationError, match="failed on traced"):
        graphport.convert(checkpoint, out, backend="traced", fault=0.02, **options)
    with pytest.raises(graphport.VerificationError, match="failed on traced"):
        graphport.convert(checkpoint, out, backend="traced", edit_weights=True, **options)
    with pytest.raises(graphport.RequestError, match="starts from a torch network"):
        graphport.convert(usual, out, backend="traced")


def test_a_backend_that_quantizes_is_held_to_the_budget_through_its_runner(chain, inputs, out):
    options = {"backend": "quantizing", "precision": "int8", "images": inputs}
    bundle = graphport.convert(chain, out, **options)
    assert bundle.verified
    assert "QuantizeLinear" not in operators(bundle.model)
    (measured,) = bundle.manifest.budget.measurements
    assert (measured.backend, measured.inputs) == ("quantizing", 10)
    assert bundle.manifest.backends[0].built["samples"] == 5  # none of the holdout
    assert 0 < measured.drop < 1
    assert cli_json("verify", out)["verified"]
    with pytest.raises(graphport.VerificationError, match="on quantizing: INT8 loses too"):
        graphport.convert(chain, out, **options, levels=14, keep_failed=True)
    assert (out.with_name("out-failed") / "quantizing/model.own").exists()


def test_a_backend_has_its_own_names_order_and_layout(outside, tmp_path, out):
    text = """g (float[1, 2, 3, 4] a, float[1, 2, 3, 4] b)
        => (float[1, 2, 3, 4] difference, float[1, 4, 3, 4] both) {
        difference = Sub (a, b)
        both = Concat <axis = 1> (a, b) }"""
    graphport.convert(graphs.write(tmp_path / "two.onnx", text), out, backend="nhwc")
    stored = graphport.Bundle(out).manifest.backends[0].tensors
    names = [(each.name, each.backend_name) for each in stored]
    assert names == [("b", "in0"), ("a", "in1"), ("both", "out0"), ("difference", "out1")]
    assert {each.permutation for each in stored} == {(0, 2, 3, 1)}
    a, b = np.random.default_rng(0).random((2, 1, 2, 3, 4), np.float32)
    np.testing.assert_array_equal(graphport.load(out)({"a": a, "b": b})["difference"], a - b)
    assert cli_json("verify", out)["verified"]


def test_a_declared_tolerance_is_backed_by_the_metric(chain, inputs, out):
    with pytest.raises(graphport.VerificationError, match="failed on half-undeclared"):
        graphport.convert(chain, out, backend="half-undeclared")
    bundle = graphport.convert(chain, out, backend="half", images=inputs)
    assert bundle.verified
    assert bundle.manifest.budget.tolerance == 0.05
    assert [each.backend for each in bundle.manifest.budget.measurements] == ["half"]
    assert cli_json("verify", out)["verified"]
    with pytest.raises(graphport.VerificationError, match=r"the limit is 5\.0%"):
        graphport.convert(chain, out, backend="half", images=inputs, fault=0.08)
    with pytest.raises(graphport.VerificationError, match="budget check failed on half"):
        graphport.convert(chain, out, backend="half", images=inputs, fault=0.04, max_drop=0.1)
    with pytest.raises(graphport.RequestError, match="Make a bundle for each"):
        graphport.convert(chain, out, backend=["half", "onnxruntime"])


@pytest.mark.parametrize(
    ("backend", "precision"), [("half", "fp32"), ("quantizing", "int8"), ("plain", "int8")]
)
def test_a_lossy_backend_that_is_right_only_at_the_users_shape_fails(
    backend, precision, outside, inputs, tmp_path, out
):
    text = """g (float[1, 8, h, w] x) => (float[1, 8, h, w] y) {
        y = Conv <pads = [1, 1, 1, 1]> (x, weights) }"""
    source = reduced.write(tmp_path / "free.onnx", text, weights=reduced.noise(8, 8, 3, 3))
    options = {"backend": backend, "precision": precision, "images": inputs}
    assert graphport.convert(source, out, **options).verified
    with pytest.raises(graphport.VerificationError, match=f"outputs check failed on {backend}"):
        graphport.convert(source, out, **options, right_at=12)


def test_a_converter_runs_in_the_python_that_the_user_names(
    outside, plain, tmp_path, out, monkeypatch
):
    monkeypatch.setenv("GRAPHPORT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("GRAPHPORT_CACHE_MB", "100")
    venv.create(tmp_path / "vendor", symlinks=os.name != "nt")
    python = tmp_path / "vendor" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    bundle = graphport.convert(plain, out, backend="elsewhere", vendor_python=python)
    assert bundle.verified
    assert not bundle.manifest.backends[0].built["has_numpy"]
    assert bundle.manifest.backends[0].built["wrote"].startswith("(private)")
    for entry in (tmp_path / "cache").glob("*.zip"):  # that environment may change unseen
        with zipfile.ZipFile(entry) as archive:
            assert "bundle/manifest.json" not in archive.namelist()
    with pytest.raises(graphport.UnavailableError, match="There is no Python at"):
        graphport.convert(plain, out, backend="elsewhere", vendor_python=tmp_path / "none")


def test_a_pass_is_listed_if_it_changed_the_graph_and_can_be_left_out(outside, plain, out):
    def renamed(path):
        return {node.name.startswith("outside") for node in onnx.load(path).graph.node}

    bundle = graphport.convert(plain, out)
    assert bundle.manifest.changed_by("pass", "rename")
    assert not bundle.manifest.changed_by("pass", "idle")
    assert renamed(bundle.model) == {True}
    assert renamed(bundle.file(bundle.manifest.network)) == {False}
    cli(plain, "-o", out, "--skip-pass", "rename")
    assert "pass: rename" not in graphport.Bundle(out).manifest.steps
    assert renamed(bundle.model) == {False}
    assert "Did you mean rename?" in cli(plain, "--skip-pass", "renam", status=2).stderr
