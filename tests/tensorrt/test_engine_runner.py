"""The runner, on strict fakes of TensorRT and of the CUDA runtime."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import graphport
from graphport import GraphportError, RequestError, UnavailableError
from support import graphs

RANGES = {"backend": "tensorrt", "size": "8..64", "batch": "1..4"}
every_release = pytest.mark.parametrize("major", [8, 10, 11])


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@every_release
def test_shapes_vary_and_buffers_are_reused(major, machine, plain, out):
    fake = machine(major)
    bundle = graphport.convert(plain, out, **RANGES)
    assert bundle.verified
    inputs = [noise(1, 3, 8, 8), noise(4, 3, 64, 64), noise(2, 3, 9, 30), noise(1, 3, 8, 8)]
    with graphport.load(bundle, device_id=1) as predict:
        results = predict(inputs[:2])
        fake.faults.calls.clear()
        with ThreadPoolExecutor(2) as pool:
            results += pool.map(predict, inputs[2:])
        assert not {"cudaMalloc", "cudaMallocHost"} & set(fake.faults.calls)
        assert fake.cuda.current.index == 1
    for x, result in zip(inputs, results, strict=True):
        np.testing.assert_array_equal(result["y"], 4 * x.max(axis=(2, 3)))
    assert (fake.cuda.held, fake.contexts) == (0, 0)
    predict.close()
    with pytest.raises(RequestError, match="closed"):
        predict(inputs[0])


@every_release
def test_outputs_of_data_dependent_size(major, machine, by_data, out):
    machine(major)
    with graphport.load(graphport.convert(by_data, out, backend="tensorrt", batch="1..9")) as run:
        for x in (-np.ones((1, 8), np.float32), noise(2, 8), noise(9, 8), noise(1, 8)):
            found = run(x)["y"]
            assert found.dtype == np.int64  # though 8.6 has no such type
            np.testing.assert_array_equal(found, np.nonzero(x > 0))


@every_release
@pytest.mark.parametrize("graph", ["plain", "by_data"])
def test_each_call_may_fail_and_nothing_leaks(major, graph, machine, request, out):
    fake = machine(major)
    ranges = RANGES if graph == "plain" else {"backend": "tensorrt", "batch": "1..4"}
    bundle = graphport.convert(request.getfixturevalue(graph), out, verify=False, **ranges)
    inputs = [noise(n, *((3, 8, 8) if graph == "plain" else (8,))) for n in (1, 4)]

    def use():
        with graphport.load(bundle) as predict:
            return [result["y"] for result in predict(inputs)]

    fake.faults.calls.clear()
    expected, calls = use(), list(fake.faults.calls)
    assert {"cudaMalloc", "cudaFreeHost", "execute_async_v3", "set_input_shape"} <= set(calls)
    for index, name in enumerate(calls):
        fake.faults.calls, fake.faults.failing = [], index
        with pytest.raises(GraphportError) as caught:
            use()
        assert "--debug" not in caught.value.fix, name  # no stray exception
        assert "echo" not in caught.value.cause
        assert (fake.cuda.held, fake.contexts) == (0, 0), (index, name)

    # A call that failed does not spoil the next.
    for name in ("cudaMalloc", "cudaMallocHost", "set_input_shape", "execute_async_v3"):
        fake.faults.failing = None
        with graphport.load(bundle) as predict:
            predict(inputs[0])
            fake.faults.failing = name
            with pytest.raises(GraphportError):
                predict(inputs[1])
            fake.faults.failing = None
            np.testing.assert_array_equal(predict(inputs[1])["y"], expected[1])


def test_a_predictor_that_is_never_closed(machine, plain, out):
    fake = machine(10)
    graphport.load(graphport.convert(plain, out, **RANGES))(noise(1, 3, 8, 8))
    gc.collect()
    assert (fake.cuda.held, fake.contexts) == (0, 0)


def test_a_wrong_engine_fails_verification(machine, plain, out, monkeypatch):
    cuda = machine(11).cuda
    write = cuda.write
    monkeypatch.setattr(cuda, "write", lambda at, data: write(at, data[4:] + data[:4]))
    with pytest.raises(GraphportError, match="outputs check failed on tensorrt"):
        graphport.convert(plain, out, **RANGES)
    assert not out.exists()


def test_an_engine_of_another_release(machine, plain, out):
    machine(8)
    bundle = graphport.convert(plain, out, **RANGES)
    built = bundle.manifest.backends[0].built
    assert built["tensorrt"] == "8.6.1"
    assert built["gpu"] == {"name": "Fake GPU 0", "compute_capability": "8.6"}
    machine(10)
    with pytest.raises(UnavailableError, match=r"built with TensorRT 8\.6\.1.*TensorRT 10\.3\.0"):
        graphport.load(bundle)
    assert graphport.convert(bundle, out.with_name("again")).verified


def test_a_version_compatible_engine_holds_code(machine, plain, out, monkeypatch):
    machine(8)
    bundle = graphport.convert(plain, out, version_compatible=True, **RANGES)
    assert bundle.verified
    machine(10)
    monkeypatch.setattr("graphport_tensorrt._engine._built_here", set())  # as in a new process
    with pytest.raises(RequestError, match="--trust-engine"):
        graphport.load(bundle)
    assert graphport.load(bundle, trust_engine=True)(noise(1, 3, 8, 8))["y"].shape == (1, 3)


def test_a_shape_outside_the_profile(machine, tmp_path, out):
    machine(11)
    source = graphs.write(
        tmp_path / "m.onnx", "m (float[1, t] x) => (float[1, t] y) { y = Abs (x) }"
    )
    bundle = graphport.convert(source, out, backend="tensorrt", profile="t=4..20")
    with pytest.raises(GraphportError, match="from 1x4 to 1x20, and not 1x21"):
        graphport.load(bundle)(noise(1, 21))


def test_older_cuda_pythons(machine, plain, out, monkeypatch):
    cuda = machine(8).cuda
    monkeypatch.setitem(sys.modules, "cuda.bindings.runtime", None)
    monkeypatch.setitem(sys.modules, "cuda.cudart", cuda.module)
    bundle = graphport.convert(plain, out, **RANGES)
    assert bundle.verified

    def no_driver():
        raise RuntimeError("Failed to dlopen libcuda.so.1")

    for module, cause in (
        (SimpleNamespace(cudaGetDeviceCount=no_driver), "driver"),
        (None, "cuda-python"),
    ):
        monkeypatch.setitem(sys.modules, "cuda.cudart", module)
        with pytest.raises(UnavailableError, match=cause):
            graphport.load(bundle)
