"""The vacc backend, against a stand-in for vamc."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import yaml

import graphport
from graphport import GraphportError, RequestError, UnavailableError
from support import PHOTOS, vamc as fake
from support.running import cli, contents, declared, operators
from support.samples import read_npz, write_two_inputs

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the stand-in is a script")


@pytest.fixture
def vamc(tmp_path_factory, monkeypatch):
    return fake.put_on_path(tmp_path_factory.mktemp("sdk"), monkeypatch)


@pytest.fixture
def two(tmp_path):
    return write_two_inputs(tmp_path)


def test_a_detector_is_compiled_from_its_static_raw_fp32_graph(detector, vamc, out):
    options = {"backend": "vacc", "precision": "int8", "size": 96, "batch": 1, "images": PHOTOS[0]}
    bundle = graphport.convert(detector, out, **options)
    assert {path.as_posix() for path in contents(out / "vacc")} == {
        *("vamc.yaml", "vamc.log"),
        *(f"model-int8/mod.{suffix}" for suffix in ("so", "json", "params")),
    }
    seen = json.loads((out / "vacc/model-int8/mod.json").read_text())
    assert seen["samples"] == 1
    assert seen["config"]["frontend"]["shape"] == {"images": [1, 3, 96, 96]}
    assert seen["config"]["backend"] == {
        "type": "tvm_vacc",
        "dtype": "int8",
        "compile": {"cluster_mode": 0, "data_transport_mode": 1},
        "quantize": {"calibrate_mode": "percentile", "quantize_per_channel": True},
    }
    assert declared(bundle.model)["class_map_8"] == [1, 2, 12, 12]
    assert not operators(bundle.model) & {"QuantizeLinear", "NonMaxSuppression", "Cast"}
    assert (out / "vacc/vamc.log").read_text() == "compiling in .\n"
    assert not any(b".graphport-" in data for data in contents(out).values())

    assert not bundle.verified
    assert any(c.backend == "vacc" and c.status == "not run" for c in bundle.manifest.checks)
    assert any(c.backend == "onnxruntime" and c.status == "passed" for c in bundle.manifest.checks)
    with pytest.raises(UnavailableError, match="--backend onnxruntime"):
        graphport.load(bundle)
    runnable = graphport.convert(
        bundle, out.with_name("check"), backend="onnxruntime", precision="fp32"
    )
    assert len(graphport.load(runnable)(PHOTOS[0]))


def test_a_prepared_folder_compiles_after_it_has_moved(lab, tmp_path, out, monkeypatch):
    options = {"backend": "vacc", "precision": "int8", "batch": 3, "vacc_name": "my.net"}
    graphport.convert("toy:plain", out, prepare_only=True, images=PHOTOS, **options)
    assert onnx.load(out / "vacc/model.onnx").opset_import[0].version == 11
    assert not any(os.fsencode(tmp_path) in data for data in contents(out / "vacc").values())
    graphport.write_dataset("toy:plain", tmp_path / "single", format="vacc-npz", images=PHOTOS)
    singles = np.concatenate([sample["images"] for sample in read_npz(tmp_path / "single")])
    private = tmp_path / "out-private/calibration"
    batches = [sample["images"] for sample in read_npz(private)]
    np.testing.assert_array_equal(batches, singles[[[0, 1, 2], [3, 0, 1]]])
    back = {"format": "vacc-npz", "calibration": private}
    assert graphport.write_dataset(out, tmp_path / "single", **back).count == 6
    np.testing.assert_array_equal(read_npz(tmp_path / "single")[3]["images"], singles[3:])

    fake.put_on_path(tmp_path, monkeypatch)
    subprocess.run([out / "vacc/compile.sh"], cwd="/", check=True)
    assert not os.path.lexists(out / "vacc/calibration")
    shutil.rmtree(out / "vacc/my.net-int8")
    moved = Path(shutil.move(out / "vacc", tmp_path / "the SDK's machine"))
    shutil.rmtree(out)
    assert subprocess.run([moved / "compile.sh"], check=False).returncode == 2
    for mood, status in (("fail", 1), ("lazy", 1), ("fine", 0), ("fine", 0)):
        monkeypatch.setenv("VAMC_MOOD", mood)
        done = subprocess.run(
            [moved / "compile.sh", private], cwd="/", capture_output=True, check=False
        )
        assert done.returncode == status
    made = sorted(os.listdir(moved / "my.net-int8"))
    assert made == ["my.net.json", "my.net.params", "my.net.so"]


def test_two_inputs_and_the_quantizers_options(two, out):
    model, arrays, feeds = two
    graphport.convert(
        model,
        out,
        backend="vacc",
        precision="int8",
        prepare_only=True,
        images=arrays,
        vacc_calibrate_mode="mse",
        vacc_per_channel=False,
        vacc_skip_conv=["0", "3"],
        vacc_set=["compile.opt_level=2", "quantize.exclude_layers=[4, 5]"],
    )
    np.testing.assert_equal(read_npz(out.with_name("out-private") / "calibration"), feeds)
    config = yaml.safe_load((out / "vacc/vamc.yaml").read_text())
    assert config["frontend"]["shape"] == {"texts": [1, 2, 3], "pixels": [1, 3, 8, 8]}
    assert config["backend"]["compile"]["opt_level"] == 2
    assert config["backend"]["quantize"] == {
        "calibrate_mode": "mse",
        "quantize_per_channel": False,
        "skip_conv_layers": [0, 3],
        "exclude_layers": [4, 5],
    }


def test_fp16_is_the_default_and_keeps_no_images(two, out):
    bundle = graphport.convert(two[0], out, backend="vacc", prepare_only=True, images=two[1])
    assert bundle.manifest.precision == "fp16"
    assert sorted(os.listdir(out / "vacc")) == ["compile.sh", "model.onnx", "vamc.yaml"]


def test_without_vamc_the_status_is_3(two, out):
    done = cli(two[0], "--backend", "vacc", "-o", out, status=3, env={"PATH": ""})
    assert "--prepare-only" in done.stderr
    assert not out.exists()


@pytest.mark.parametrize(
    ("mood", "message", "logged"),
    [
        ("fail", "exited with status 1[^$]*Swish is not supported", "Swish"),
        ("lazy", "no error, but did not make mod.so, mod.params", "compiling"),
    ],
)
def test_a_failed_compilation_keeps_its_log_and_the_earlier_bundle(
    two, vamc, out, tmp_path, monkeypatch, mood, message, logged
):
    graphport.convert(two[0], out, backend="vacc")
    before = contents(out)
    monkeypatch.setenv("VAMC_MOOD", mood)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(GraphportError, match=message) as caught:
        graphport.convert(two[0], out, backend="vacc")
    assert caught.value.exit_status == 1
    assert logged in Path(re.search(r"log is (.*\.log)", caught.value.fix)[1]).read_text()
    assert contents(out) == before


def test_a_vamc_that_cannot_start(two, vamc, out):
    vamc.write_text("#!/absent/python\n")
    with pytest.raises(UnavailableError, match="cannot be started"):
        graphport.convert(two[0], out, backend="vacc")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int8"}, "needs images"),
        ({"precision": "fp32"}, "does not offer fp32"),
        ({"outputs": "final"}, "network alone, so --outputs final"),
        ({"embed_preprocess": True}, "network alone, so --embed-preprocess"),
        ({"size": "32..64"}, "fixed shapes only"),
        ({"vacc_per_channel": False}, "--vacc-per-channel is for INT8"),
        ({"vacc_set": "quantize.x=1"}, "quantize.x is for INT8"),
        ({"vacc_set": "workspace.path=/"}, "--vacc-set cannot be"),
        ({"vacc_set": "compile.x=[1"}, "--vacc-set cannot be"),
        ({"vacc_name": "../up"}, "--vacc-name cannot be"),
        ({"vacc_vdsp": "{"}, "--vacc-vdsp cannot be"),
    ],
)
def test_bad_requests_write_nothing(lab, out, options, message):
    with pytest.raises(RequestError, match=message):
        graphport.convert("toy:plain", out, backend="vacc", prepare_only=True, **options)
    assert not out.exists()
