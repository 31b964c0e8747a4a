import subprocess
import sys

import numpy as np
import onnx
import pytest

import graphport
from support import PHOTOS, SHARED, graphs, needs_shared
from support.running import cli, cli_json, declared, operators, run_onnx


def test_a_plain_file_is_simplified_and_keeps_its_axes(plain, out):
    bundle = graphport.convert(plain, out)
    assert bundle.verified
    assert declared(bundle.model) == {"x": ["n", 3, "h", "w"], "y": ["n", 3]}
    assert [node.op_type for node in onnx.load(bundle.model).graph.node].count("Mul") == 1
    assert bundle.manifest.opset == 13
    x = np.random.default_rng(0).random((3, 3, 5, 7), np.float32)
    np.testing.assert_allclose(graphport.load(bundle)(x)["y"], 4 * x.max((2, 3)))


def test_it_needs_no_vision_plugin(plain, site, tmp_path, out, monkeypatch):
    monkeypatch.setenv("GRAPHPORT_DISABLE_PLUGINS", "vision,scrfd,tensorrt,openmmlab,yolo-world")
    for name in ("graphport_vision", "cv2", "PIL"):
        (site / f"{name}.py").write_text("raise ImportError('not installed')")
    np.save(tmp_path / "x.npy", x := np.random.default_rng(0).random((1, 3, 8, 16), np.float32))
    assert cli_json(plain, "-o", out, "--size", "8x16", "--images", tmp_path / "x.npy")["verified"]
    (found,) = cli_json("run", out, tmp_path / "x.npy")
    np.testing.assert_allclose(found["outputs"]["y"], 4 * x.max((2, 3)))


HOST = """
import sys, threading, graphport

def import_torch_meanwhile(event, arguments):
    if event == "import" and arguments[0].startswith("onnxsim.") and not threads:
        threads.append(threading.Thread(target=lambda: print(__import__("torch").__name__)))
        threads[0].start()
        threads[0].join()

threads = []
if sys.argv[3] == "busy":
    sys.addaudithook(import_torch_meanwhile)
graphport.convert(*sys.argv[1:3])
print("torch" in sys.modules, __import__("torch").__name__)
"""


@pytest.mark.parametrize(
    ("host", "printed"), [("busy", "torch True torch"), ("idle", "False torch")]
)
def test_simplifying_loads_no_torch_and_hides_none_from_the_host(host, printed, site, plain, out):
    (site / "torch.py").touch()
    words = [sys.executable, "-c", HOST, plain, out, host]
    assert subprocess.check_output(words, text=True).split() == printed.split()


def test_its_axes_can_be_narrowed_and_its_opset_raised(plain, out):
    bundle = graphport.convert(plain, out, size="48x64", batch="1..4", opset=18)
    assert declared(bundle.model) == {"x": ["n", 3, 48, 64], "y": ["n", 3]}
    assert onnx.load(bundle.model).opset_import[0].version == 18
    with pytest.raises(graphport.RequestError, match=r"not float32 \[5, 3, 48, 64\]"):
        graphport.load(bundle)(np.zeros((5, 3, 48, 64), np.float32))
    with pytest.raises(graphport.RequestError, match="cannot become dynamic"):
        graphport.convert(bundle.model, out.with_name("wider"), size="dynamic")


def test_it_is_checked_by_its_tensors(lab, out):
    text = "g (float[1, 3, 8, 8] images) => (float[1, 3, 8, 8] y) { y = Relu (images) }"
    source = graphs.write(out.with_name("relu.onnx"), text)
    with pytest.raises(graphport.VerificationError, match="outputs check failed"):
        graphport.convert(source, out, fault="swapped_colours")


def test_several_inputs_of_other_types(tmp_path, out):
    text = """g (float[b, t] x, int64[b] k, bool flip) => (float[b] y, int64[b] twice) {
        y = ReduceMax <axes = [1], keepdims = 0> (x)
        twice = Add (k, k)
    }"""
    graphport.convert(graphs.write(tmp_path / "model", text), out)
    np.savez(tmp_path / "in.npz", x=np.array([[1, 2]], np.float32), k=np.array([3]), flip=True)
    assert cli_json("run", out, tmp_path / "in.npz")[0]["outputs"] == {"y": [2.0], "twice": [6]}
    assert "takes tensors and not images" in cli("run", out, PHOTOS[0], status=2).stderr
    with pytest.raises(graphport.RequestError, match="--size does not apply"):
        graphport.convert(tmp_path / "model", out, size=64)


def test_wrong_declarations_are_repaired(tmp_path, out):
    text = "g (float[1, 3, ?, ?] x) => (float[1, 3, 640, 640] y) { y = Relu (x) }"
    bundle = graphport.convert(graphs.write(tmp_path / "a.onnx", text), out)
    assert declared(bundle.model)["y"] == [1, 3, "height", "width"]


def test_a_length_that_depends_on_the_data_stays_free(tmp_path, out):
    text = "g (float[6] x) => (int64[1, ?] y) { r = Relu (x)\n y = NonZero (r) }"
    bundle = graphport.convert(graphs.write(tmp_path / "a.onnx", text), out)
    assert declared(bundle.model)["y"] == [1, "y_dim1"]


def test_a_batch_that_is_free_in_name_only_is_fixed(tmp_path, out):
    text = """g (float[n, 4] x) => (float[n, 4] y) {
        shape = Constant <value = int64[2] {1, 4}> ()
        y = Reshape (x, shape)
    }"""
    source = graphs.write(tmp_path / "a.onnx", text)
    assert "fixed at 1" in graphport.convert(source, out).manifest.notes[0]
    with pytest.raises(graphport.RequestError, match=r"cannot take x \[2, 4\]"):
        graphport.convert(source, out, batch="dynamic")


def test_external_data_is_taken_in(detector, tmp_path, out):
    source = tmp_path / "split.onnx"
    onnx.save(
        onnx.load(detector.path / "source/network.onnx"),
        source,
        save_as_external_data=True,
        location="weights",
    )
    bundle = graphport.convert(source, out, size=64, batch=1)
    (tmp_path / "weights").unlink()
    assert run_onnx(bundle.model, np.zeros((1, 3, 64, 64), np.float32))
    with pytest.raises(graphport.RequestError, match="external data"):
        graphport.convert(source, out)


def test_a_file_that_no_runtime_here_loads_is_refused_but_can_be_inspected(tmp_path, out):
    model = onnx.load(
        graphs.write(tmp_path / "a.onnx", "g (float[1] x) => (float[1] y) { y = mmdeploy.Odd (x) }")
    )
    model.opset_import.append(onnx.helper.make_opsetid("mmdeploy", 1))
    onnx.save(model, tmp_path / "a.onnx")
    with pytest.raises(graphport.RequestError, match=r"cannot load the source.*Odd"):
        graphport.convert(tmp_path / "a.onnx", out)
    assert cli_json("inspect", tmp_path / "a.onnx")["operators"] == {"Odd": 1}


@needs_shared
@pytest.mark.parametrize(
    "name",
    [
        "scrfd/det_500m.onnx",
        "scrfd/scrfd_2.5g_bnkps.onnx",
        "rtmdet/rtmdet_nano_person_end2end.onnx",
    ],
)
def test_published_files(name, out):
    bundle = graphport.convert(SHARED / "data/weights" / name, out)
    assert bundle.verified
    assert "Conv" in operators(bundle.model)


def test_a_file_that_never_answers_is_not_called_verified(tmp_path, out):
    text = """g (float[1, 3, 8, 8] x) => (int64[4, ?] y) {
        limit = Constant <value = float {%s}> ()
        above = Greater (x, limit)
        y = NonZero (above)
    }"""
    assert graphport.convert(graphs.write(tmp_path / "a.onnx", text % "128.0"), out).verified
    with pytest.raises(graphport.VerificationError, match="the same output for every input"):
        graphport.convert(graphs.write(tmp_path / "a.onnx", text % "999.0"), out)


def test_nan_on_zeros_and_free_channels(tmp_path, out):
    text = """g (float[n, c, h, w] x) => (float[n, c, h, w] y) {
        norm = ReduceL2 (x)
        y = Div (x, norm)
    }"""
    bundle = graphport.convert(graphs.write(tmp_path / "a.onnx", text), out, size=16)
    assert bundle.verified
    assert declared(bundle.model)["x"] == ["n", 3, 16, 16]


def test_an_input_of_unknown_rank_is_refused(plain, out):
    model = onnx.load(plain)
    model.graph.input[0].type.tensor_type.ClearField("shape")
    onnx.save(model, plain)
    with pytest.raises(graphport.RequestError, match="no declared rank"):
        graphport.convert(plain, out)
