"""Our backends pass the suite, and backends that are wrong on purpose fail it."""

from collections import Counter

import numpy as np
import onnxruntime
import pytest

from graphport.plugin import Availability, Backend, Capabilities
from graphport.testing import BackendSuite, check_backend
from support import vamc
from support.fake_tensorrt import fake_machine


class TestOnnxRuntime(BackendSuite):
    backend = "onnxruntime"


class TestOpenVino(BackendSuite):
    backend = "openvino"


def outcomes(backend, **options):
    checks = check_backend(backend, **options)
    return Counter(c.status if c.status == "passed" else c.detail.split(":")[0] for c in checks)


@pytest.mark.parametrize("major", [8, 10, 11])
def test_tensorrt_on_a_fake_gpu(major, monkeypatch):
    fake_machine(monkeypatch, major)
    assert outcomes("tensorrt") == {"passed": 13}


@pytest.mark.long
def test_tensorrt_rtx_builds_every_graph_that_it_does_not_decline():
    pytest.importorskip("tensorrt_rtx")
    found = outcomes("tensorrt", tensorrt_version="rtx", optimization_level=0)
    assert found["passed"] + found["compiled, and not run"] == 12


def test_vacc_with_a_fake_compiler(tmp_path, monkeypatch):
    vamc.put_on_path(tmp_path, monkeypatch)
    assert outcomes("vacc") == {
        "compiled, and not run": 8,
        "it declares that it takes fixed shapes only": 2,
        "it declares that it takes the network alone": 3,
    }


def backend(change=lambda outputs, feeds, memory: outputs, feed=dict, **fields):
    class Runner:
        def __init__(self, artifact, request):
            file = artifact.built.get("file", artifact.model)
            self.session, self.memory = onnxruntime.InferenceSession(str(file)), {}

        def run(self, feeds):
            names = [each.name for each in self.session.get_outputs()]
            outputs = dict(zip(names, self.session.run(None, feed(feeds)), strict=True))
            return change(outputs, feeds, self.memory)

        def close(self):
            pass

    fields = {"availability": lambda request: Availability(), **fields}
    return Backend(name="wrong", summary="", open=Runner, **fields)


def each_output(change):
    return backend(lambda outputs, *_: {name: change(array) for name, array in outputs.items()})


def shares_buffers(outputs, feeds, memory):
    for name, array in outputs.items():
        memory.setdefault((name, array.shape), array)[...] = array
    return {name: memory[name, array.shape] for name, array in outputs.items()}


def clears_inputs(outputs, feeds, memory):
    for array in feeds.values():
        array[...] = 0
    return outputs


WRONG = {
    "is off by": each_output(lambda a: a.astype(np.float16).astype(a.dtype)),
    "is int32": each_output(lambda a: a.astype(np.int32) if a.dtype == np.int64 else a),
    "is float32 [4, 5, 6], not": each_output(np.squeeze),
    "(call 2": backend(lambda outputs, feeds, memory: memory.setdefault("first", outputs)),
    "overwritten": backend(shares_buffers),
    "changed its inputs": backend(clears_inputs),
    "reverse order": backend(feed=lambda f: dict(zip(sorted(f)[::-1], f.values(), strict=True))),
    "not contiguous": backend(
        feed=lambda f: {n: a.ravel("K").reshape(a.shape) for n, a in f.items()}
    ),
    "the outputs are": backend(lambda outputs, *_: dict([outputs.popitem()])),
    "first place": backend(compile=lambda artifact, _: {"file": str(artifact.model)}),
    "not JSON serializable": backend(compile=lambda artifact, _: {"path": artifact.model}),
    "outside": backend(compile=lambda artifact, _: artifact.model.with_suffix(".x").touch()),
    "no reason": backend(availability=lambda request: Availability(can_run=False)),
}


@pytest.mark.parametrize("fault", WRONG)
def test_a_wrong_backend_fails(fault):
    assert any(c.status == "failed" and fault in c.detail for c in check_backend(WRONG[fault]))


def test_a_right_one_passes_and_its_skips_are_counted():
    limits = Capabilities(max_opset=11, unsupported_operators=frozenset({"TopK"}))
    assert outcomes(backend(capabilities=limits)) == {
        "passed": 12,
        "it declares that it lacks TopK": 1,
    }
