"""What asks for too much is refused before it is made: each case runs under a cap on both."""

import io
import json
import struct
import sys
import zipfile
import zlib
from functools import partial

import h5py
import numpy as np
import pytest

import graphport
from support import graphs, reduced, warm
from support.running import forge

if sys.platform != "linux":
    pytest.skip("the caps are Linux's", allow_module_level=True)
from support import mishaps


@pytest.fixture
def refusal(tmp_path):
    def refusal(function, *arguments, **options):
        answer = tmp_path / "answer"
        call = partial(function, *arguments, **options)
        assert warm.finish(warm.start(mishaps.under_caps, call, answer)) == 0
        return answer.read_text(encoding="utf-8")

    return refusal


def sparse(path, size):
    with path.open("wb") as file:
        file.truncate(size)
    return path


def test_an_image_that_declares_too_many_pixels(refusal, detector, tmp_path):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = struct.pack(">IIBBBBB", 30_000, 30_000, 8, 2, 0, 0, 0)
    parts = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(bytes(999))) + chunk(b"IEND", b"")
    (tmp_path / "vast.png").write_bytes(b"\x89PNG\r\n\x1a\n" + parts)
    assert "30000x30000, over the limit" in refusal(
        mishaps.predict, detector.path, tmp_path / "vast.png"
    )


@pytest.mark.parametrize("change", [{"resize": "cover"}, {"size": [10**6, 10**6]}])
def test_a_resize_that_would_be_vast(change, refusal, own_detector):
    forge(own_detector, lambda manifest: manifest["description"]["preprocess"].update(change))
    if "size" in change:
        forge(own_detector, lambda manifest: manifest["description"].update(size="dynamic"))
    line = np.zeros((1, 60_000, 3), np.uint8)
    assert "over the limit" in refusal(mishaps.predict, own_detector, line)


def test_a_batch_and_size_that_no_memory_holds(refusal, plain, out):
    assert "GiB, over the limit" in refusal(graphport.convert, plain, out, batch=10**6, size=640)


LOOP = """g (float[1] x) => (float[1] y) {{
    n = Constant <value = int64 {{{}}}> ()
    yes = Constant <value = bool {{1}}> ()
    y = Loop (n, yes, x) <body = b (int64 i, bool c, float[1] a) => (bool d, float[1] e) {{
        d = {}
        e = Neg (a)
    }}>
}}"""


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("g (float[1, 3, 99999, 99999] x) => (float[1, 3, 99999, 99999] y) { y = Abs (x) }", "GiB"),
        (
            """g (float[1] x) => (float[1] y) {
                shape = Constant <value = int64[2] {100000, 100000}> ()
                vast = Expand (x, shape)
                top = ReduceMax <keepdims = 0> (vast)
                y = Add (x, top)
            }""",
            "The tensor 'vast'",
        ),
        (LOOP.format(10**15, "Identity (c)"), "loop with more iterations"),
    ],
)
def test_a_graph_that_asks_for_too_much(text, cause, refusal, tmp_path, out):
    assert cause in refusal(graphport.convert, graphs.write(tmp_path / "a.onnx", text), out)


def test_a_loop_that_ends_by_its_condition_is_taken(tmp_path, out):
    source = graphs.write(tmp_path / "a.onnx", LOOP.format(2**63 - 1, "Not (c)"))
    assert graphport.convert(source, out).verified


@pytest.mark.parametrize("zipped", [False, True])
def test_arrays_that_declare_too_much(zipped, refusal, plain, out, tmp_path):
    graphport.convert(plain, out)
    header, path = io.BytesIO(), tmp_path / "vast.npz"
    fields = {"descr": "<f4", "fortran_order": False, "shape": (1, 3, 50_000, 50_000)}
    np.lib.format.write_array_header_1_0(header, fields)
    path.write_bytes(header.getvalue())
    if zipped:
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("x.npy", header.getvalue())
    assert "27.9 GiB, over the limit" in refusal(mishaps.predict, out, path)


def test_a_calibration_sample_that_declares_too_much(refusal, tmp_path, out):
    with h5py.File(tmp_path / "set.h5", "w") as file:
        file.create_dataset("calib_data/end2end/input/0", (10**6, 10**6), "f4", chunks=(9, 9))
    source, options = reduced.chain(tmp_path / "chain.onnx"), {"precision": "int8"}
    cause = refusal(graphport.convert, source, out, calibration=tmp_path / "set.h5", **options)
    assert "over the limit" in cause


def test_texts_that_are_too_large(refusal, plain, out, checkpoint, tmp_path):
    graphport.convert(plain, out)
    sparse(out / "manifest.json", 2**31)
    assert "limit of 64 MiB" in refusal(graphport.load, out)
    listing = sparse(tmp_path / "images.txt", 2**32)
    cause = refusal(
        graphport.write_dataset, checkpoint, tmp_path / "set", images=listing, format="vacc-npz"
    )
    assert "limit of 2,048 MiB" in cause


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a = [0] * 10**12", "longer than"),
        ("a = [i for i in range(10**5) for j in range(10**5) if not j]", "steps"),
        ("a = " + "[" * 5000 + "]" * 5000, "nest"),
        ("a = 1\n" * 400_000, "larger than"),
    ],
    ids=["length", "loops", "nesting", "size"],
)
def test_a_config_that_asks_for_too_much(text, cause, refusal, checkpoint, tmp_path, out):
    (tmp_path / "config.py").write_text(text)
    assert cause in refusal(graphport.convert, checkpoint, out, config=tmp_path / "config.py")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [({"num_classes": 3 * 10**6}, "4 GiB, the limit"), ({"depth": 10**6}, "layers, the limit")],
)
def test_a_config_of_a_vast_network(arguments, cause, checkpoint, tmp_path, out):
    small = {"embed_dim": 6, "img_size": 16} if "depth" in arguments else {"embed_dim": 384}
    config = {"architecture": "vit_tiny_patch16_224", "model_args": arguments | small}
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text(json.dumps(config))
    (tmp_path / "model/pytorch_model.bin").write_bytes(checkpoint.read_bytes())
    with pytest.raises(graphport.RequestError, match=cause):
        graphport.convert(tmp_path / "model", out)
