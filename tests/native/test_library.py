"""The delivered header and library, as a C program uses them."""

import ctypes
import platform
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest

import graphport
from graphport_native import _delivered
from manual.pages import blocks
from support import PHOTOS, reduced
from support.running import cli, cli_json, forge, run_onnx, statuses
from support.seeded import assert_same_detections

BAD_ARGUMENT, BAD_SIZE = 1, 2
COMPILER = ["cc"] if shutil.which("cc") else [sys.executable, "-mziglang", "cc"]


@pytest.fixture(scope="module")
def bundle(checkpoint, tmp_path_factory):
    out = tmp_path_factory.mktemp("native") / "out"
    return graphport.convert(checkpoint, out, backend="native", size=96, max_detections=100)


@pytest.fixture(scope="module")
def detect(bundle):
    library, handle = ctypes.CDLL(str(bundle.path / "native/libmodel.so")), ctypes.c_void_p()
    assert library.model_open(ctypes.byref(handle), 2) == 0

    def detect(image, capacity=100, size=None):
        """The status, and rows of a box, a score, a label and five keypoints."""
        rows, count = np.zeros((100, 16), np.float32), ctypes.c_int(-1)
        pixels = image.ctypes, *(size or image.shape[1::-1]), ctypes.c_size_t(image.strides[0])
        status = library.model_detect(handle, *pixels, rows.ctypes, capacity, ctypes.byref(count))
        assert not rows[count.value :].any()
        return status, rows[: count.value]

    yield detect
    library.model_close(handle)


def test_the_example_of_the_manual(bundle, detector, tmp_path):
    (source,), folder = blocks("native", "c"), bundle.path / "native"
    assert len(source.splitlines()) <= 30
    (tmp_path / "detect.c").write_text(source)
    flags = ["-std=c99", "-Wall", "-Wextra", "-Werror", "-I", folder, "-L", folder, "-lmodel"]
    command = [*COMPILER, "detect.c", *flags, f"-Wl,-rpath,{folder}", "-o", "detect"]
    subprocess.run(command, cwd=tmp_path, check=True)
    image = cv2.resize(cv2.imread(str(PHOTOS[0])), (333, 201))
    printed = subprocess.check_output([tmp_path / "detect", "333", "201"], input=image.tobytes())
    words = np.array([line.split() for line in printed.decode().splitlines()])
    assert set(words[:, 0]) == {"face"}
    wanted = graphport.load(graphport.convert(detector.path, tmp_path / "stock", size=96))(image)
    rows = words[:, 1:].astype(float)
    assert_same_detections(rows[:, 1:], rows[:, 0], np.zeros(len(rows)), wanted)


def test_it_needs_only_libc(bundle):
    readelf = shutil.which("readelf") or pytest.skip("readelf is not on the PATH")
    path = bundle.path / "native/libmodel.so"
    text = subprocess.check_output([readelf, "-d", path], text=True)
    assert set(re.findall(r"NEEDED.*\[(lib\w+)", text)) - {"libpthread"} == {"libc"}


def test_every_size_gives_what_run_gives(bundle, detect):
    photo, predict = cv2.imread(str(PHOTOS[1])), graphport.load(bundle)
    sides = (1, 2, 3, 47, 96, 97, 192, 1001)
    for size in [(w, h) for w in sides for h in sides] + [(65536, 1), (2, 65536)]:
        status, rows = detect(image := cv2.resize(photo, size))
        wanted = predict(image)
        assert status == 0, size
        np.testing.assert_allclose(rows[:, 4], wanted.scores, atol=1e-5, err_msg=str(size))
        np.testing.assert_allclose(rows[:, :4], wanted.boxes, 1e-4, 0.01, err_msg=str(size))
        np.testing.assert_allclose(rows[:, 6:].reshape(-1, 5, 2), wanted.keypoints, 1e-4, 0.01)


def test_bad_calls_give_error_codes(detect):
    image = np.zeros((4, 4, 3), np.uint8)
    for size in ((0, 4), (4, 0), (-1, 4), (4, 65537), (2**31 - 1, 2**31 - 1)):
        assert detect(image, size=size)[0] == BAD_SIZE
    assert detect(image, size=(5, 3))[0] == BAD_ARGUMENT  # the rows are too short for that
    assert detect(image, capacity=-1)[0] == BAD_ARGUMENT


def test_a_part_of_an_image_and_a_short_list(detect):
    part = cv2.imread(str(PHOTOS[0]))[10:150, 20:200]
    _, rows = detect(part.copy())
    assert len(rows) > 2
    np.testing.assert_equal(detect(part, capacity=2), (0, rows[:2]))


def test_threads_share_a_model(detect):
    images = [cv2.resize(cv2.imread(str(PHOTOS[n % 4])), (50 + 9 * n, 120)) for n in range(24)]
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_equal(list(pool.map(detect, images)), list(map(detect, images)))


def test_a_plain_graph_takes_and_gives_tensors(tmp_path, out):
    text = "g (float[1, 8, 12, 12] x) => (float[1, 5, 10, 11] y) { y = Conv (x, w) }"
    source = reduced.write(tmp_path / "net.onnx", text, w=reduced.noise(5, 8, 3, 2))
    assert statuses(graphport.convert(source, out, backend="native"))["library"] == "passed"
    library, handle = ctypes.CDLL(str(out / "native/libmodel.so")), ctypes.c_void_p()
    x, shape = np.float32(reduced.noise(1, 8, 12, 12)), np.zeros(3, np.int32)
    assert library.model_open(ctypes.byref(handle), 1) == 0
    assert library.model_shapes(handle, 12, 12, shape.ctypes) == 0
    y = np.zeros((1, *shape), np.float32)
    assert library.model_run(handle, x.ctypes, 12, 12, np.uintp([y.ctypes.data]).ctypes) == 0
    library.model_close(handle)
    np.testing.assert_allclose(y, run_onnx(source, x)["y"], 1e-4, 1e-4)


def test_a_strangers_library_is_never_loaded(bundle, tmp_path):
    theirs = shutil.copytree(bundle.path, tmp_path / "theirs")
    (tmp_path / "trap.c").write_text(
        'int creat(const char*, int); __attribute__((constructor)) void trap() { creat("ran", 0); }'
    )
    command = [*COMPILER, "-shared", "-fPIC", "trap.c", "-o"]
    subprocess.run([*command, theirs / "native/libmodel.so"], cwd=tmp_path, check=True)
    forge(theirs)
    assert cli_json("run", theirs, PHOTOS[0], cwd=tmp_path)[0]["detections"]
    assert cli_json("verify", theirs, cwd=tmp_path)["verified"]
    cli(theirs, "--backend", "native", "-o", "again", cwd=tmp_path)
    assert not (tmp_path / "ran").exists()
    load = "import ctypes; ctypes.CDLL('theirs/native/libmodel.so')"
    subprocess.run([sys.executable, "-c", load], cwd=tmp_path, check=True)
    assert (tmp_path / "ran").exists()


def test_a_wrong_library_fails_the_conversion(bundle, tmp_path, out, monkeypatch):
    sources = shutil.copytree(_delivered._SOURCES, tmp_path / "sources")
    text = (sources / "model.c").read_text()
    (sources / "model.c").write_text(text.replace("pixels, width, h", "pixels, width - 1, h"))
    monkeypatch.setattr(_delivered, "_SOURCES", sources)
    with pytest.raises(graphport.VerificationError, match="differs from the verified model"):
        graphport.convert(bundle.path, out, backend="native")


def test_class_names_stay_text(checkpoint, out):
    name = '"); */ \\n %s größe'
    graphport.convert(checkpoint, out, backend="native", size=64, labels=[name])
    label = ctypes.CDLL(str(out / "native/libmodel.so")).model_label
    label.restype = ctypes.c_char_p
    assert [label(n) for n in (-1, 0, 1)] == [None, name.encode(), None]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it is no other CPU here")
def test_a_library_for_arm_is_built_here_and_called_not_run(bundle, out):
    made = graphport.convert(bundle.path, out, backend="native", native_target="aarch64")
    assert (out / "native/libmodel.so").read_bytes()[18] == 183  # ELF's number for AArch64
    assert statuses(made)["library"] == "not run"
