import os
import shutil

import pytest

import graphport
from graphport import RequestError, UnavailableError
from graphport.plugin import Artifact, Backend, Request, find_record
from support import graphs, reduced
from support.running import cli


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chain")
    return graphport.convert(reduced.chain(folder / "a.onnx"), folder / "out", backend="openvino")


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def renamed(path):
    path.write_text(path.read_text().replace('names="y"', 'names="logits"'))


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("model.xml", cut, "cannot read"),
        ("model.bin", cut, "cannot read"),
        ("model.bin", os.unlink, "model.bin is missing"),
        ("model.xml", lambda path: path.write_text("<html/>"), "cannot read"),
        ("model.xml", renamed, "another model"),
    ],
)
def test_a_damaged_or_foreign_ir(name, damage, cause, bundle, out):
    shutil.copytree(bundle.path, out)
    damage(out / "openvino" / name)
    with pytest.raises(RequestError, match=f"openvino/{name} (has changed|is missing)"):
        graphport.load(out)
    # The backend does not rely on the manifest's hashes.
    built = bundle.manifest.backends[0].built
    artifact = Artifact(out / "model.onnx", out / "openvino", built=built)
    with pytest.raises(RequestError, match=cause) as caught:
        find_record(Backend, "openvino").open(artifact, Request())
    assert ".cpp" not in caught.value.cause


def test_an_operator_that_openvino_lacks_is_named(tmp_path, out):
    source = graphs.write(tmp_path / "a.onnx", "g (float[4, 2, 2] x) => (float[4] y) {y = Det (x)}")
    with pytest.raises(RequestError, match=r"lacks these operators: Det\."):
        graphport.convert(source, out, backend="openvino")
    assert not out.exists()


def test_a_missing_device_is_no_reason_to_use_the_cpu(plain, bundle, out):
    with pytest.raises(UnavailableError, match=r"no device GPU\.9, only: CPU"):
        graphport.convert(plain, out, backend="openvino", openvino_device="gpu.9")
    with pytest.raises(UnavailableError, match=r"no device GPU\.9"):
        graphport.load(bundle, openvino_device="GPU.9")


def test_a_device_without_fp32(plain, out, pretend):
    pretend("FP16", "INT8")
    with pytest.raises(UnavailableError, match="cannot compute in FP32"):
        graphport.convert(plain, out, backend="openvino")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"openvino_device": "AUTO:GPU,CPU"}, "choose among devices"),
        ({"openvino_device": "../CPU"}, "write it as CPU"),
        ({"openvino_option": "INFERENCE_PRECISION_HINT=bf16"}, "--precision decides"),
        ({"openvino_option": "NUM_STREAMS"}, "KEY=VALUE"),
        ({"openvino_option": "SPEED=HIGH"}, "no property SPEED"),
        ({"openvino_option": "PERFORMANCE_HINT=HIGH"}, "PERFORMANCE_HINT"),
        ({"openvino_input_shape": "1x3x0x8"}, "lengths from 1 up"),
        ({"openvino_input_shape": "1x4x8x8"}, "the model takes -1x3x-1x-1"),
    ],
)
def test_wrong_options(options, cause, plain, out):
    with pytest.raises(RequestError, match=cause):
        graphport.convert(plain, out, backend="openvino", **options)
    assert not out.exists()


def test_a_library_that_does_not_import(plain, out, site):
    (site / "openvino.py").write_text("raise ImportError('libopenvino.so is gone')")
    stderr = cli(plain, "-o", out, "--backend", "openvino", status=3).stderr
    assert "libopenvino.so is gone" in stderr
    assert "graphport[openvino]" in stderr
