"""What a command delivers can go to a customer: it has none of the user's names, folders or pixels.

The pixels are sought as the graph is fed them and as they are stored, in every array of every file.
"""

import base64
import io
import json
import re
import shutil
import zipfile

import cv2
import h5py
import numpy as np
import onnx
import pytest
import torch

import graphport
from graphport_torch import read_checkpoint
from openmmlab import tiny
from support import graphs, reduced, scrfd, vamc, yolo_world
from support.deploy import deploy_config, write_config
from support.running import cli

USER, FOLDER, PHOTO = "zelda-quux", "secret project", "patient"
SIDE = 64
#: No shipped photo has this colour. Each of the user's has a corner of it.
MARK = (251, 3, 247)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home") / USER / FOLDER
    folder.mkdir(parents=True)
    for path in sorted(reduced.crops(folder / "scans", 48).iterdir()):
        image = cv2.resize(cv2.imread(str(path)), (SIDE, SIDE))
        image[:16, :16] = MARK
        cv2.imwrite(str(path.with_stem(f"{PHOTO}{path.stem}")), image)
        path.unlink()
    (folder / f"scans/{PHOTO}-broken.png").write_bytes(b"no image")
    (folder / f"scans/{PHOTO}.jxl").touch()
    for name, save in (("faces", scrfd.save), ("world", yolo_world.save)):
        text = read_checkpoint(save(folder / f"{name}.pth")).config_text
        (folder / f"{name}.py").write_text(text, encoding="utf-8")
    weights = tiny.PLAIN_MODELS["resnet"].save(folder).rename(folder / "model.pth")
    (folder / "model.py").write_text(read_checkpoint(weights).config_text, encoding="utf-8")
    write_config(folder / "deploy.py", deploy_config("mmpretrain"))
    write_config(folder / "trt.py", {"backend_config": {"type": "tensorrt"}})
    (folder / "texts.txt").write_text("cat\ndog")
    (folder / "names.txt").write_text("visage")
    traced = onnx.load(
        graphs.write(folder / "g.onnx", "g (float[1] input) => (float[1] y) { y = Abs (input) }")
    )
    traced.graph.node[0].doc_string = f"{folder}/train.py(12): forward"
    onnx.save(traced, folder / "g.onnx")
    options = {"size": SIDE, "score_threshold": 0.05, "max_detections": 20}
    graphport.convert(folder / "faces.pth", folder / "base", **options)
    return folder


def contents_of(data):
    """The bytes, then those of each archive's member, and every array or picture among them."""
    yield data
    if zipfile.is_zipfile(io.BytesIO(data)):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            for name in archive.namelist():
                yield from contents_of(archive.read(name))
    elif data.startswith(b"\x93NUMPY"):
        yield np.load(io.BytesIO(data))
    elif data.startswith(b"\x89HDF"):
        with h5py.File(io.BytesIO(data)) as file:
            file.visit((names := []).append)
            yield from (file[n][()] for n in names if isinstance(file[n], h5py.Dataset))
    elif data.startswith(b"\xff\xd8"):
        yield cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR)
    for picture in re.findall(rb"base64,([\w+/=]+)", data):
        yield from contents_of(base64.b64decode(picture))


def shows_the_mark(content):
    if isinstance(content, bytes):  # raw tensors: a row of one colour plane, or of pixels
        row = (np.full(16, MARK[0], np.float32) - 127.5) / 128
        return row.tobytes() in content or bytes(MARK) * 16 in content
    image = np.squeeze(content)
    if image.ndim != 3 or 3 not in (image.shape[0], image.shape[2]):
        return False
    if image.shape[0] == 3:
        image = image.transpose(1, 2, 0) * 128 + 127.5
    return bool((np.abs(image.astype(float) - MARK).max(2) < 20).sum() > 50)


def leaks(folder):
    """The names of the files that give something away."""
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert files
    words = [word.encode() for word in (USER, FOLDER, PHOTO, "scans")]
    return {
        path.name
        for path in files
        for content in contents_of(path.read_bytes())
        if shows_the_mark(content)
        or (isinstance(content, bytes) and any(w in content for w in words))
    }


INT8 = "--precision int8 --images {}/scans"
TENSORRT = "--backend tensorrt --prepare-only --tensorrt-version 10.3"
PHOTO_0 = f"{{}}/scans/{PHOTO}0.png"
COMMANDS = {
    "fp32": "{}/faces.pth --config {}/faces.py --size 64 --images {}/scans --raw-sample -o OUT",
    "labels": "{}/base --labels {}/names.txt --backend openvino -o OUT",
    "int8": f"{{}}/model.pth {INT8} --max-drop 100 -o OUT",
    "onnx": "{}/g.onnx -o OUT",
    "trtexec": f"{{}}/base {TENSORRT} --timing-cache {{}}/t.cache --images {{}}/scans -o OUT",
    "vacc": f"{{}}/base --backend vacc {INT8} -o OUT",
    "vacc prepared": f"{{}}/base --backend vacc {INT8} --prepare-only -o OUT",
    "tune": "tune {}/base --images {}/scans --backend onnxruntime --precision fp32 --outputs final "
    "--nms standard --no-pad-to-stride --no-select-first --no-embed-preprocess -o OUT",
    "triton": "triton {}/base -o OUT",
    "scrfd2onnx": f"scrfd2onnx {{}}/faces.py {{}}/faces.pth --shape 64 --input-img {PHOTO_0} "
    "--output-file OUT/faces.onnx",
    "yolo-world": "yolo-world {}/world.py {}/world.pth --custom-text {}/texts.txt --img-size 64 "
    "--without-nms --work-dir OUT",
    "onnx2tensorrt": "onnx2tensorrt {}/trt.py {}/g.onnx OUT/g --tensorrt-version rtx",
}


@pytest.mark.parametrize("relative", [False, pytest.param(True, marks=pytest.mark.long)])
@pytest.mark.parametrize("name", COMMANDS)
def test_no_delivered_file_gives_anything_away(name, relative, home, out, tmp_path, monkeypatch):
    if name == "onnx2tensorrt":
        pytest.importorskip("tensorrt_rtx")
    vamc.put_on_path(tmp_path, monkeypatch)
    place = f"{USER}/{FOLDER}" if relative else str(home)
    words = [word.replace("{}", place).replace("OUT", str(out)) for word in COMMANDS[name].split()]
    cli(*words, cwd=home.parents[1])
    assert leaks(out) == set()


def test_a_batch_and_failed_work_give_nothing_away(home, out, lab):
    job = {"source": "base", "output": str(out), "images": "scans"}
    (home / "jobs.toml").write_text("".join(f"{k} = {json.dumps(v)}\n" for k, v in job.items()))
    cli("batch", home / "jobs.toml")
    assert leaks(out) == set()
    flags = ("--images", home / "scans", "--keep-failed", "--fault", "wrong_decode")
    cli(home / "base", *flags, "-o", out, status=1)
    assert leaks(out.with_name("out-failed")) == set()


def test_a_modules_example_stays_out(home, out):
    pixels = cv2.imread(str(home / f"scans/{PHOTO}0.png")).transpose(2, 0, 1)
    example = (torch.tensor(pixels)[None] - 127.5) / 128
    graphport.convert(torch.nn.Conv2d(3, 4, 3), out, example_inputs=example, raw_sample=True)
    assert leaks(out) == set()


def test_deploy_calls_its_pictures_private(home, out):
    files = [home / name for name in ("deploy.py", "model.py", "model.pth", f"scans/{PHOTO}0.png")]
    said = cli("deploy", *files, "--dump-info", "--work-dir", out).stderr
    assert leaks(out) <= {"output_pytorch.jpg", "output_onnxruntime.jpg"}
    assert "keep them private: output_pytorch.jpg, output_onnxruntime.jpg" in said


def test_samples_for_a_compiler_lie_beside_the_bundle(home, out):
    flags = ("--backend", "vacc", "--precision", "int8", "--prepare-only", "--count", 2)
    done = cli(home / "base", *flags, "--images", home / "scans", "-o", out)
    private = out.with_name("out-private")
    assert f"{private} is private" in done.stderr
    assert leaks(private) == {"000000.npz", "000001.npz"}, "the search does find pixels"
    assert not private.stat().st_mode & 0o077
    cli(home / "base", *flags, "--images", home / "scans", "-o", out)
    assert not private.with_name("out-private.bak").exists()
    shutil.copy(home / "names.txt", private)
    cli(home / "base", *flags, "--images", home / "scans", "-o", out)
    assert private.with_name("out-private.bak").joinpath("names.txt").exists()
