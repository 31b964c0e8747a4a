"""Models whose weights do not fit one ONNX file. Here a file holds 10 kB.

tests/benchmarks/large_model.py has one of real size.
"""

import hashlib
import json
import os
import shutil
import sys

import jsonschema
import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from torch import nn

import graphport
from graphport import RequestError
from graphport.graphs import read_graph, write_graph
from graphport.plugin import FileLayout
from support import ROOT, graphs
from support.fake_cuda import FakeCuda, Faults
from support.running import cli, cli_json, forge, operators, run_onnx

FIRST, SECOND = np.random.default_rng(0).normal(size=(2, 64, 64)).astype(np.float32)
X = np.random.default_rng(1).random((1, 64), np.float32)
EXPECTED = np.maximum(X @ FIRST, 0) @ SECOND
TEXT = """g (float[1, 64] x) => (float[1, 64] y) {
    a = MatMul (x, first)  same = Identity (a)  b = Relu (same)  y = MatMul (b, second)
}"""
PLUGIN = """
import onnx, onnx_ir
from graphport.plugin import Pass, hookimpl
GRAPHPORT_API = 1

def rescale(graph, conversion):
    for tensor, factor in zip(graph.graph.initializer, {factors}):
        values = onnx_ir.from_proto(tensor).numpy() * factor
        tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
    return graph

@hookimpl
def graphport_passes():
    yield Pass(name="rescale", summary="changes the weights", run=rescale)
"""


@pytest.fixture(autouse=True)
def small_files(monkeypatch):
    monkeypatch.setattr("graphport._support.weights.MOST_BYTES", 10_000)


def save(path, where="initializers", **settings):
    path.parent.mkdir(exist_ok=True)
    model = onnx.load(graphs.write(path, TEXT))
    for tensor in map(numpy_helper.from_array, (FIRST, SECOND), ("first", "second")):
        if where == "nodes":
            node = onnx.helper.make_node("Constant", [], [tensor.name], value=tensor)
            model.graph.node.insert(0, node)
        else:
            model.graph.initializer.append(tensor)
    onnx.save(model, path, save_as_external_data=True, convert_attribute=True, **settings)
    return path


@pytest.fixture
def source(tmp_path):
    return save(tmp_path / "given/large.onnx", location="weights.bin")


def assert_right(model):
    np.testing.assert_allclose(run_onnx(model, X)["y"], EXPECTED, atol=1e-4)


@pytest.mark.parametrize("where", ["initializers", "nodes"])
def test_the_bundle_has_the_weights_and_needs_no_source(where, tmp_path, out):
    source = save(tmp_path / "given/large.onnx", where, all_tensors_to_one_file=False)
    assert graphport.convert(source, out, opset=13 if where == "nodes" else 15).verified
    shutil.rmtree(source.parent)
    moved = out.rename(tmp_path / "moved")
    manifest = json.loads((moved / "manifest.json").read_text())
    jsonschema.validate(
        manifest, json.loads((ROOT / "docs/reference/manifest.schema.json").read_text())
    )
    assert manifest["format_version"] == 2
    for name in ("model.onnx", "source/network.onnx"):
        data = (moved / f"{name}.data").read_bytes()
        assert manifest["files"][f"{name}.data"] == hashlib.sha256(data).hexdigest()
        assert FIRST.tobytes() in data
        assert (moved / name).stat().st_size < FIRST.nbytes
        assert str(tmp_path).encode() not in (moved / name).read_bytes()
        onnx.checker.check_model(moved / name)
        assert_right(moved / name)


def test_the_bundle_is_used_like_any_other(source, tmp_path, out):
    bundle = graphport.convert(source, out)
    assert "Identity" not in operators(bundle.model)  # it was simplified
    np.testing.assert_allclose(graphport.load(out)({"x": X})["y"], EXPECTED, atol=1e-4)
    cli("verify", out)
    assert cli_json("inspect", out)["intact"]
    cli("triton", out, "-o", tmp_path / "repository")
    assert_right(tmp_path / "repository/out/1/model.onnx")
    again = graphport.convert(out, tmp_path / "again", backend="openvino")
    assert again.verified
    shutil.rmtree(out)
    np.testing.assert_allclose(graphport.load(again)({"x": X})["y"], EXPECTED, atol=1e-4)


@pytest.mark.parametrize(
    "exporter", ["torchscript", pytest.param("dynamo", marks=pytest.mark.long)]
)
def test_a_module(exporter, out):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64)).eval()
    x = torch.from_numpy(X[None])
    bundle = graphport.convert(module, out, example_inputs=x, exporter=exporter)
    assert bundle.verified
    assert (out / "model.onnx.data").stat().st_size >= 2 * FIRST.nbytes
    [result] = run_onnx(bundle.model, X[None]).values()
    np.testing.assert_allclose(result, module(x).detach(), atol=1e-5)


def test_a_detector_with_its_postprocessors_and_probe(detector, out):
    bundle = graphport.convert(detector, out, size=64, batch=1, embed_preprocess=True)
    assert bundle.verified
    assert bundle.model.stat().st_size < (out / "model.onnx.data").stat().st_size


def test_tensorrt_builds_with_the_weights(source, out, monkeypatch):
    """With the real TensorRT-RTX, and no GPU."""
    pytest.importorskip("tensorrt_rtx")
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    monkeypatch.setitem(sys.modules, "cuda.bindings.runtime", FakeCuda(Faults(), gpus=0).module)
    graphport.convert(source, out, backend="tensorrt")
    assert (out / "tensorrt/model.engine").stat().st_size > 2 * FIRST.nbytes


def test_a_pass_reads_and_replaces_weights(install, source, out):
    install("rescale", source=PLUGIN.format(factors=(2, 0.5)))
    assert_right(graphport.convert(source, out).model)
    assert (2 * FIRST).tobytes() in (out / "model.onnx.data").read_bytes()
    assert FIRST.tobytes() in source.with_name("weights.bin").read_bytes()


def test_a_fault_is_located_and_the_work_is_kept(install, source, out):
    install("rescale", source=PLUGIN.format(factors=(1, 2)))
    with pytest.raises(graphport.VerificationError, match=r"first diverge in pass \(rescale\)"):
        graphport.convert(source, out, keep_failed=True)
    kept = run_onnx(out.with_name("out-failed") / "model.onnx", X)["y"]
    np.testing.assert_allclose(kept, 2 * EXPECTED, atol=1e-4)


def test_a_weight_without_its_data_is_never_written(install, source, out):
    forgetful = PLUGIN.format(factors=[1]).replace(
        "    return graph", "    tensor.ClearField('raw_data')\n    return graph"
    )
    install("rescale", source=forgetful)
    bundle = graphport.convert(source, out, verify=False)
    assert any("rescale makes a graph that does not load" in n for n in bundle.manifest.notes)
    assert_right(bundle.model)


def test_what_needs_one_file_is_refused(lab, source, out):
    with pytest.raises(RequestError, match="card takes no external data"):
        graphport.convert(source, out, backend="card")
    with pytest.raises(RequestError, match="lower precision"):
        graphport.convert(source, out, precision="fp16")
    with pytest.raises(RequestError, match="writes a single one"):
        graphport.convert(source, FileLayout(out / "model.onnx"))
    assert not out.exists()


def test_the_cache_sees_the_weights(source, tmp_path):
    """In a process of its own, since the cache distrusts one that has imported new modules."""
    script = """
import pathlib, graphport, graphport._support.weights
graphport._support.weights.MOST_BYTES = 10_000
for name, options in {"first": {}, "hit": {}, "other": {"raw_sample": True}}.items():
    graphport.convert("large.onnx", f"../{name}", **options)
pathlib.Path("doubled.bin").replace("weights.bin")
graphport.convert("large.onnx", "../changed")
"""
    source.with_name("doubled.bin").write_bytes((2 * FIRST).tobytes() + SECOND.tobytes())
    env = {**os.environ, "GRAPHPORT_CACHE": str(tmp_path / "cache"), "GRAPHPORT_CACHE_MB": "10"}
    done = cli("-c", script, program=sys.executable, cwd=source.parent, env=env)
    assert done.stderr.count("Nothing has changed") == 1
    assert_right(tmp_path / "hit/model.onnx")
    assert_right(tmp_path / "other/model.onnx")
    changed = run_onnx(tmp_path / "changed/model.onnx", X)["y"]
    np.testing.assert_allclose(changed, 2 * EXPECTED, atol=1e-4)


def test_damaged_or_unlisted_weights_are_refused(source, out):
    graphport.convert(source, out)
    (out / "model.onnx.data").write_bytes(SECOND.tobytes() + FIRST.tobytes())
    with pytest.raises(RequestError, match=r"model\.onnx\.data has changed"):
        graphport.load(out)
    forge(out, lambda manifest: manifest["files"].pop("model.onnx.data"))
    with pytest.raises(RequestError, match=r"model\.onnx has weights in other files"):
        graphport.load(out)


def test_a_graph_may_name_its_own_data_alone(source, out):
    graphport.convert(source, out)
    model = onnx.load(out / "model.onnx", load_external_data=False)
    model.graph.initializer[1].external_data[0].value = "../given/weights.bin"
    (out / "model.onnx").write_bytes(model.SerializeToString())
    forge(out)
    with pytest.raises(RequestError, match=r"model\.onnx has weights in other files"):
        graphport.load(out)


def test_a_graph_that_fits_is_written_as_one_file(source, tmp_path, out, monkeypatch):
    graph, _ = read_graph(source)
    monkeypatch.undo()
    write_graph(graph, tmp_path / "one.onnx")
    assert not (tmp_path / "one.onnx.data").exists()
    assert_right(tmp_path / "one.onnx")
    assert graphport.convert(source, out).manifest.format_version == 1
    assert not list(out.rglob("*.data"))
