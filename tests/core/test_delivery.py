"""Backends that cannot run here, that only prepare, or that quantize by themselves."""

import numpy as np
import onnx
import pytest

import graphport
from graphport.plugin import FileLayout
from support import graphs, reduced
from support.running import cli, operators


def outcomes(bundle):
    return {(check.name, check.backend): check.status for check in bundle.manifest.checks}


@pytest.fixture
def chain(lab, tmp_path):
    return reduced.chain(tmp_path / "chain.onnx")


@pytest.fixture
def inputs(tmp_path):
    return reduced.arrays(tmp_path / "inputs", x=(1, 8, 12, 12))


def test_a_stand_in_checks_the_graph_of_an_engine_that_cannot_run(monkeypatch, chain, inputs, out):
    monkeypatch.setenv("LAB_LACKS", "card")
    bundle = graphport.convert(chain, out, backend="strictcard", precision="int8", images=inputs)
    assert not bundle.verified
    assert outcomes(bundle)["budget", "onnxruntime"] == "passed"
    assert outcomes(bundle)["results", "strictcard"] == "not run"
    with pytest.raises(graphport.VerificationError, match="failed on onnxruntime"):
        graphport.convert("toy:baked_size", out, backend="card", size="dynamic")


def test_a_compiler_that_quantizes_elsewhere_gets_the_fp32_graph_and_all_samples(
    monkeypatch, chain, inputs, out
):
    monkeypatch.setenv("LAB_LACKS", "card")
    bundle = graphport.convert(chain, out, backend="owncard", precision="int8", images=inputs)
    assert "QuantizeLinear" not in operators(bundle.model)
    assert bundle.manifest.backends[0].built == {"samples": 12}
    assert outcomes(bundle)["outputs", "onnxruntime"] == "passed"
    assert outcomes(bundle)["budget", None] == "not run"
    bundle = graphport.convert(chain, out, backend="owncard")
    assert (bundle.manifest.precision, bundle.manifest.backends[0].built["samples"]) == ("fp16", 0)
    with pytest.raises(graphport.RequestError, match="Make a bundle for each"):
        graphport.convert(chain, out, backend=["owncard", "strictcard"], precision="fp16")


def test_preparing_needs_no_compiler_and_gives_nothing_to_run(monkeypatch, chain, inputs, out):
    monkeypatch.setenv("LAB_LACKS", "compiler")
    flags = ["--backend", "owncard", "--precision", "int8", "--images", inputs, "--no-simplify"]
    summary = " ".join(cli(chain, "-o", out, *flags, "--prepare-only").stdout.split())
    for part in ("Not verified", "prepared, and not compiled", "Compile it with owncard"):
        assert part in summary
    assert " run " not in summary.partition("Next")[2]
    assert not (out / "owncard/model.card").exists()
    assert len(list(out.glob("owncard/calibration*"))) == 12
    assert np.load(out / "owncard/examples1.npz")["x"].shape == (1, 8, 12, 12)
    with pytest.raises(graphport.UnavailableError, match="yet to be built at int8"):
        graphport.load(out)
    with pytest.raises(graphport.RequestError, match="nothing to prepare"):
        graphport.convert(chain, out, prepare_only=True)


def test_a_compiled_file_alone_leaves_the_source_beside_it(chain, tmp_path):
    before = chain.read_bytes()
    layout = FileLayout(tmp_path / "model.card", compiled=True)
    source = chain.rename(tmp_path / "model.onnx")
    assert graphport.convert(source, layout, backend="card").verified
    assert source.read_bytes() == before
    names = {path.name for path in tmp_path.iterdir()}
    assert names == {"model.onnx", "model.card", "model.card.manifest.json"}


def test_operators_that_only_the_compiler_knows_leave_it_unverified(lab, tmp_path, out):
    text = "g (float[1] x) => (float[1] y) { y = lab.Odd (x) }"
    model = onnx.load(graphs.write(tmp_path / "a.onnx", text))
    model.opset_import.append(onnx.helper.make_opsetid("lab", 1))
    onnx.save(model, tmp_path / "a.onnx")
    bundle = graphport.convert(tmp_path / "a.onnx", out, backend="strictcard")
    assert (
        outcomes(bundle)["source", None] == outcomes(bundle)["results", "strictcard"] == "not run"
    )
    assert "could not be run" in cli("verify", out, status=2).stderr
