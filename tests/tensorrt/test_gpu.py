"""Real engines on a real GPU, with whichever TensorRT is installed."""

import ctypes
import sys
from importlib import import_module

import numpy as np
import pytest

import graphport
from graphport.plugin import Backend, Request, find_record
from support import PHOTOS
from support.fake_cuda import Faults
from support.fake_tensorrt import FakeTensorRT
from support.running import cli, cli_json, run_onnx, statuses

STATE = find_record(Backend, "tensorrt").availability(Request())
pytestmark = pytest.mark.skipif(not STATE.can_run, reason=f"needs a GPU. {STATE.detail}")

RANGES = {"backend": "tensorrt", "size": "64..160", "batch": "1..4"}


def cuda(function, *arguments):
    status, *values = getattr(import_module("cuda.bindings.runtime"), function)(*arguments)
    assert not status, (function, status)
    return values[0] if values else None


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


class RealMemory:
    """Lets the fake TensorRT work on the GPU's own memory and streams."""

    def enqueue(self, stream, work):
        self.wait(stream)
        work()

    def wait(self, stream):
        cuda("cudaStreamSynchronize", stream)

    def read(self, address, size):
        data = ctypes.create_string_buffer(size)
        self._copy(ctypes.addressof(data), address, size)
        return data.raw

    def write(self, address, data):
        held = ctypes.create_string_buffer(data)
        self._copy(address, ctypes.addressof(held), len(data))

    def _copy(self, target, source, size):
        kinds = import_module("cuda.bindings.runtime").cudaMemcpyKind
        cuda("cudaMemcpy", target, source, size, kinds.cudaMemcpyDefault)
        cuda("cudaDeviceSynchronize")


@pytest.fixture(scope="module")
def engine(checkpoint, tmp_path_factory):
    out = tmp_path_factory.mktemp("engine") / "out"
    return graphport.convert(checkpoint, out, max_detections=100, **RANGES)


def test_outputs_of_data_dependent_size_on_the_real_cuda_runtime(by_data, out, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", FakeTensorRT(11, RealMemory(), Faults()).module)
    bundle = graphport.convert(by_data, out, backend="tensorrt", batch="1..9")
    with graphport.load(bundle) as predict:
        for x in (noise(2, 8), -np.ones((1, 8), np.float32), noise(9, 8)):
            np.testing.assert_array_equal(predict(x)["y"], np.nonzero(x > 0))


def test_an_onnx_file_at_several_shapes(plain, out):
    bundle = graphport.convert(plain, out, **RANGES)
    assert bundle.verified
    assert bundle.manifest.backends[0].built["gpu"]["name"] in STATE.detail
    with graphport.load(bundle) as predict:
        inputs = [noise(1, 3, 64, 64), noise(4, 3, 160, 96), noise(2, 3, 65, 70)]
        for x, result in zip(inputs, predict(inputs), strict=True):
            np.testing.assert_allclose(result["y"], 4 * x.max(axis=(2, 3)), rtol=1e-6)


def test_a_detector_is_verified_on_its_engine(engine):
    assert engine.verified, statuses(engine)
    assert {check.backend for check in engine.manifest.checks} == {None, "tensorrt"}
    assert cli_json("verify", engine.path)["verified"]
    assert len(cli_json("run", engine.path, *PHOTOS)) == len(PHOTOS)


def test_plain_nms_with_embedded_preprocessing(checkpoint, out):
    options = {"nms": "plain", "embed_preprocess": True, "score_threshold": 0.01}
    bundle = graphport.convert(checkpoint, out, max_candidates=300, **options, **RANGES)
    assert bundle.verified, statuses(bundle)
    with graphport.load(bundle) as predict:
        assert all(map(len, predict(PHOTOS)))


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_reduced_precision(precision, engine, pictures, out):
    # Synthetic weights have no accuracy to keep. The engine is still held to its graph.
    options = {"precision": precision, "images": pictures, "max_drop": 100}
    bundle = graphport.convert(engine.path, out, **options)
    assert "failed" not in statuses(bundle).values()
    assert "passed" in {c.status for c in bundle.manifest.checks if c.backend == "tensorrt"}
    cli("verify", bundle.path)


def test_a_classifier_in_fp32_is_not_rounded_to_tf32(lab, out):
    bundle = graphport.convert("toy:plain", out, backend="tensorrt", batch="1..4")
    assert bundle.verified, statuses(bundle)


def test_no_device_memory_is_left_behind(plain, out):
    bundle = graphport.convert(plain, out, backend="tensorrt", size=1024, batch="1..8")
    x = noise(8, 3, 1024, 1024)  # 96 MiB
    expected = run_onnx(plain, x)["y"]
    free = []
    for _ in range(6):
        with graphport.load(bundle) as predict:
            predict(x[:1])
            np.testing.assert_allclose(predict(x)["y"], expected, rtol=1e-6)
            in_use = cuda("cudaMemGetInfo")
        free.append(cuda("cudaMemGetInfo"))
    assert free[-1] - in_use >= x.nbytes
    assert free[1] - free[-1] < x.nbytes / 8
