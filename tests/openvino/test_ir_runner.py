from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

import graphport
from graphport import RequestError
from graphport.plugin import Artifact, Backend, Request, find_record
from support import graphs


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    source = graphs.write_plain(folder / "a.onnx")
    return graphport.convert(source, folder / "out", backend="openvino", verify=False)


def opened(bundle, **options):
    built = bundle.manifest.backends[0].built
    artifact = Artifact(bundle.model, bundle.path / "openvino", built=built)
    return closing(find_record(Backend, "openvino").open(artifact, Request(options)))


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def right(x, outputs):
    return np.array_equal(outputs["y"], 4 * x.max(axis=(2, 3)))


@pytest.mark.parametrize("places", [0, 2])
def test_threads_get_their_own_results_and_keep_them(bundle, places):
    inputs = [noise(1, 3, 200 + n % 3, 200, seed=n) for n in range(90)]
    with opened(bundle, openvino_shapes=places) as runner, ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: runner.run({"x": x}), inputs))
    assert all(map(right, inputs, results))


def test_inputs_that_are_views_or_read_only(bundle):
    x = noise(2, 8, 6, 3)
    frozen = x.transpose(0, 3, 1, 2).copy()
    frozen.flags.writeable = False
    with opened(bundle) as runner:
        for view in (x.transpose(0, 3, 1, 2)[..., ::2], frozen):
            assert right(view, runner.run({"x": view}))


def test_the_first_shapes_are_compiled_once_each_and_the_rest_share_one(bundle, ov, monkeypatch):
    compiled, real = [], ov.Core.compile_model

    def recorded(core, model, *others):
        compiled.append(str(model.input().partial_shape))
        return real(core, model, *others)

    monkeypatch.setattr(ov.Core, "compile_model", recorded)
    with opened(bundle, openvino_shapes=2) as runner:
        for side in (4, 4, 5, 6, 7, 4, 5, 6):
            x = noise(1, 3, side, 9)
            assert right(x, runner.run({"x": x}))
    assert compiled == ["[1,3,4,9]", "[1,3,5,9]", "[?,3,?,?]"]


def test_a_fixed_axis_stays_fixed_and_a_closed_model_says_so(bundle):
    with opened(bundle) as runner, pytest.raises(RequestError, match=r"takes \[-1, 3, -1, -1\]"):
        runner.run({"x": noise(1, 4, 2, 2)})
    with pytest.raises(RequestError, match="closed"):
        runner.run({"x": noise(1, 3, 2, 2)})


def test_settings_reach_the_compiled_model(bundle, ov, monkeypatch):
    models, real = [], ov.Core.compile_model
    monkeypatch.setattr(
        ov.Core, "compile_model", lambda *given: models.append(real(*given)) or models[-1]
    )
    options = {"threads": 1, "openvino_option": "PERF_COUNT=YES", "openvino_shapes": 0}
    graphport.load(bundle, **options).close()
    keys = ["INFERENCE_NUM_THREADS", "PERF_COUNT", "PERFORMANCE_HINT", "NUM_STREAMS"]
    assert [models[0].get_property(key) for key in keys] == [1, "YES", "LATENCY", 1]


def test_an_ir_that_states_one_shape_still_runs_the_others(plain, out, ov):
    options = {"openvino_input_shape": "-1x3x5x7", "verify": False}
    bundle = graphport.convert(plain, out, backend="openvino", **options)
    stated = ov.Core().read_model(out / "openvino/model.xml").input().partial_shape
    assert str(stated) == "[?,3,5,7]"
    for places in (0, 1):
        with opened(bundle, openvino_shapes=places) as runner:
            assert right(noise(2, 3, 9, 4), runner.run({"x": noise(2, 3, 9, 4)}))
