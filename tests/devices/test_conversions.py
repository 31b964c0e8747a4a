"""What all backends for phones and boards have in common, each in its real runtime."""

import os
import re
import shutil
import subprocess
from functools import cache

import numpy as np
import pytest

import graphport
from support import PHOTOS, graphs, reduced
from support.devices import cases
from support.running import PROGRAM, cli, cli_json, contents, forge, run_onnx, statuses
from support.seeded import assert_same_detections

FIXED = {"size": 96, "batch": 1}
FILES = {
    "ncnn": ["model.bin", "model.param"],
    "mnn": ["model.mnn"],
    "litert": ["model.tflite"],
    "executorch": ["model.pte"],
    "qnn": ["model.qnn.onnx"],
    "rknn": ["model.rknn"],
    "coreml": ["model.mlpackage"],
}
LAYERS = "net (float[1, 3, 8, 8] x) => (float[1, 3, 8, 8] y) {{ {} }}"
EXACT = cases("ncnn", "mnn", "litert", long=["executorch"])


@pytest.fixture(scope="module")
def converted(detector, tmp_path_factory):
    @cache
    def convert(backend, **options):
        out = tmp_path_factory.mktemp(backend) / "out"
        return graphport.convert(detector.path, out, backend=backend, **FIXED, **options)

    return convert


@pytest.fixture(scope="module")
def arrays(tmp_path_factory):
    return reduced.arrays(tmp_path_factory.mktemp("arrays"), x=(1, 8, 12, 12))


def size_of(folder):
    return sum(map(len, contents(folder).values()))


@pytest.mark.parametrize("backend", EXACT)
def test_a_detector_gives_what_it_gives_in_onnx_runtime(backend, converted):
    bundle = converted(backend)
    assert bundle.verdict == f"Verified against the source, on {backend}"
    assert sorted(os.listdir(bundle.path / backend)) == FILES[backend]
    assert bundle.manifest.description["outputs"] == ("final" if backend == "mnn" else "decoded")
    wanted, found = (graphport.load(b)(PHOTOS[0]) for b in (converted("onnxruntime"), bundle))
    assert_same_detections(wanted.boxes, wanted.scores, wanted.labels, found)


@pytest.mark.parametrize("backend", EXACT)
@pytest.mark.parametrize("options", [{"batch": 2}, {"embed_preprocess": True}], ids=str)
def test_other_inputs(backend, options, detector, out):
    assert graphport.convert(detector.path, out, backend=backend, **FIXED | options).verified


@pytest.mark.parametrize("backend", ["mnn", "litert"])
def test_a_bundle_runs_and_verifies_without_torch(backend, converted, site):
    (site / "torch.py").write_text("raise ImportError('no torch here')")
    assert cli_json("run", converted(backend).path, PHOTOS[0], fresh=True)[0]["detections"]
    assert cli_json("verify", converted(backend).path, fresh=True)["verified"]


@pytest.mark.parametrize("backend", ["ncnn", "mnn", "litert"])
def test_fp16_halves_the_weights_and_is_held_to_the_budget(backend, converted):
    half = converted(backend, precision="fp16", max_drop=20)
    assert size_of(half.path / backend) / size_of(converted(backend).path / backend) < 0.58
    assert statuses(half)["budget"] == "passed"


@pytest.mark.parametrize("backend", cases("ncnn", "mnn", "litert", "executorch", "qnn", "rknn"))
def test_int8_leaves_the_sensitive_layer_in_float(backend, arrays, tmp_path, out):
    source = reduced.chain(tmp_path / "net.onnx", outlier=3000)
    options = {"precision": "int8", "images": arrays, "calibration_method": "minmax"}
    bundle = graphport.convert(source, out, backend=backend, **options)
    budget = bundle.manifest.budget
    assert list(budget.float_layers) == ["third"]
    assert budget.measurements[-1].backend == backend
    x = np.random.default_rng(5).standard_normal((1, 8, 12, 12), np.float32)
    with graphport.load(bundle) as predict:
        lost = reduced.lost_variance(run_onnx(source, x)["y"], predict({"x": x})["y"])
    assert 0.005 < lost < 1  # the first bound shows that it is quantized


@pytest.mark.parametrize("backend", cases("ncnn", "mnn", "litert", long=["executorch"]))
def test_int8_around_pools_and_residuals_is_that_of_the_graph(backend, arrays, tmp_path, out):
    text = """g (float[1, 8, 12, 12] x) => (float[1, 8, 12, 12] y) {
        a = Conv <pads = [1, 1, 1, 1]> (x, w)
        sum = Add (a, x)
        b = Relu (sum)
        c = Conv <pads = [1, 1, 1, 1]> (b, w)
        both = Concat <axis = 1> (c, x)
        mean = GlobalAveragePool (both)
        gate = Conv (mean, wide)
        gated = Mul (both, gate)
        y = Conv (gated, narrow)
    }"""
    shapes = {"w": (8, 8, 3, 3), "wide": (16, 16, 1, 1), "narrow": (8, 16, 1, 1)}
    weights = {name: reduced.noise(*shape) for name, shape in shapes.items()}
    source = reduced.write(tmp_path / "net.onnx", text, **weights)
    options = {"backend": backend, "precision": "int8", "images": arrays, "verify": False}
    bundle = graphport.convert(source, out, **options)
    x = np.load(arrays / "0.npz")["x"]
    found = graphport.load(bundle)({"x": x})["y"]
    assert reduced.lost_variance(run_onnx(bundle.model, x)["y"], found) < 0.1


@pytest.mark.parametrize("backend", ["ncnn", "mnn", "litert"])
def test_int8_stores_a_byte_for_each_weight(backend, converted, tmp_path):
    photos = reduced.crops(tmp_path / "photos", 8)
    small = converted(backend, precision="int8", images=photos, verify=False)
    assert size_of(small.path / backend) / size_of(converted(backend).path / backend) < 0.45


@pytest.mark.parametrize("backend", cases(*FILES))
def test_an_operator_that_it_lacks_is_named(backend, tmp_path, out):
    op = "Asinh" if backend == "rknn" else "Hardmax"
    source = graphs.write(tmp_path / "net.onnx", LAYERS.format(f"a = Relu (x) y = {op} (a)"))
    with pytest.raises(graphport.RequestError, match=op):
        graphport.convert(source, out, backend=backend)
    assert os.listdir(tmp_path) == ["net.onnx"]


@pytest.mark.parametrize("backend", cases("ncnn", "mnn", "litert", "executorch", "qnn"))
def test_a_file_that_it_cannot_load_is_named(backend, tmp_path, out):
    graphport.convert(reduced.chain(tmp_path / "net.onnx"), out, backend=backend)
    (out / backend / FILES[backend][-1]).write_text("no layers")
    forge(out)
    done = cli("verify", out, status=1)
    assert f"cannot load {FILES[backend][-1]}" in done.stderr


@pytest.mark.parametrize("backend", cases("mnn", long=sorted(FILES.keys() - {"mnn"})))
def test_no_converter_touches_the_network_or_the_users_files(backend, tmp_path):
    strace = shutil.which("strace") or pytest.skip("strace is not on the PATH")
    (home := tmp_path / "home").mkdir()
    reduced.chain(home / "net.onnx")
    before, log = contents(home), tmp_path / "calls"
    watched = [strace, "-f", "--seccomp-bpf", "-e", "trace=connect,sendto,execve", "-o", log]
    words = ["net.onnx", "--backend", backend, "-o", tmp_path / "out"]
    subprocess.run([*watched, PROGRAM, *words], cwd=home, check=True, capture_output=True)
    assert contents(home) == before
    assert "execve" in log.read_text()
    assert not re.findall(r'AF_INET|"pip3?"', log.read_text())
