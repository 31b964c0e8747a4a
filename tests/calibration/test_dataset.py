"""Writing calibration sets, and reading them back."""

import json
import os
import shutil
import subprocess
import sys

import cv2
import h5py
import numpy as np
import pytest

import graphport
from graphport import RequestError
from support import scrfd, yolo_world
from support.running import contents
from support.samples import read_h5, read_npz, write_h5, write_two_inputs
from support.toys import MEAN, STD

pytestmark = pytest.mark.usefixtures("lab")

READERS = {
    "vacc-h5": lambda path: read_h5(path, "calib_data/input"),
    "tensorrt-h5": lambda path: read_h5(path, "calib_data/end2end/input"),
    "vacc-npz": lambda path: [sample["images"] for sample in read_npz(path)],
}
TEXT_FORMAT = """
from graphport.plugin import CalibrationFormat, hookimpl
import numpy as np

GRAPHPORT_API = 1

@hookimpl
def graphport_calibration_formats():
    yield CalibrationFormat(
        name="levels",
        summary="one number for each sample",
        write=lambda path, samples, inputs: path.write_text(
            "levels" + "".join(f" {s['images'].mean():.2f}" for s in samples)),
        recognises=lambda path: path.is_file() and path.read_bytes().startswith(b"levels"),
        read=lambda path, inputs: [
            lambda level=level: {"images": np.full((1, 3, 64, 64), float(level) / 4)}
            for level in path.read_text().split()[1:]],
    )
"""


def fed(path, height=64, width=64):
    rgb = cv2.resize(cv2.imread(str(path)), (width, height))[..., ::-1]
    return ((rgb - np.float32(MEAN)) / np.float32(STD)).transpose(2, 0, 1)[None]


def write(output, format="vacc-h5", **options):
    return graphport.write_dataset("toy:plain", output, format=format, **options)


def stored(tmp_path, **options):
    return READERS["vacc-h5"](write(tmp_path / "set.h5", **options).path)


def assert_are(samples, paths):
    np.testing.assert_array_equal(samples, [fed(path) for path in paths], strict=True)


@pytest.mark.parametrize("format", READERS)
def test_each_sample_is_what_inference_feeds_and_can_be_read_back(photos, tmp_path, format):
    written = write(tmp_path / "new/set", format, images=photos[0].parent, size="32x48")
    assert (written.count, written.shapes) == (12, {"images": (1, 3, 32, 48)})
    expected = [fed(path, 32, 48) for path in photos]
    np.testing.assert_array_equal(READERS[format](written.path), expected, strict=True)
    again = stored(tmp_path, calibration=written.path, size="32x48")
    np.testing.assert_array_equal(again, expected, strict=True)
    assert os.listdir(tmp_path / "new") == ["set"]


def test_a_bundle_needs_no_torch_and_stores_what_its_runtime_gets(
    detector, photos, tmp_path, monkeypatch
):
    import onnxruntime

    (tmp_path / "torch.py").write_text("raise ImportError('there is no torch here')")
    flags = ["--images", photos[0], "--format", "tensorrt-h5", "-o", "set.h5", "--json"]
    done = subprocess.run(
        [sys.executable, "-m", "graphport", "dataset", detector.path, *flags],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        check=True,
    )
    assert json.loads(done.stdout)["count"] == 1
    with h5py.File(tmp_path / "set.h5") as file:
        sample = file["calib_data/end2end/input/0"]
        assert (sample.compression, sample.compression_opts, len(sample.attrs)) == ("gzip", 4, 0)
        sample = sample[...]

    seen, run = [], onnxruntime.InferenceSession.run
    monkeypatch.setattr(
        onnxruntime.InferenceSession,
        "run",
        lambda self, names, feeds, *rest: seen.append(feeds) or run(self, names, feeds, *rest),
    )
    graphport.load(detector)(photos[0])
    np.testing.assert_array_equal(sample, seen[-1]["images"], strict=True)


def test_the_choice_is_seeded_and_keeps_the_order(photos, tmp_path):
    def chosen(**options):
        known = [fed(path).tobytes() for path in photos]
        samples = stored(tmp_path, images=photos[0].parent, **options)
        return [known.index(sample.tobytes()) for sample in samples]

    first = chosen(count=5)
    assert (len(first), first) == (5, sorted(set(first)))
    assert chosen(count=5) == first != chosen(count=5, seed=1)
    assert chosen(count=99) == list(range(12))


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("list.txt", "b c.png\nå/ä.png\n", "utf-8"),
        ("list.txt", "# mine\r\n\r\n  b c.png 7\r\nå\\ä.png\t12  \r\n\r\n", "utf-16"),
        ("list.csv", 'class;file\ncat;"b c.png"\ndog;å/ä.png\n;\n', "utf-8-sig"),
        ("a.json", '{"images": [{"file_name": "b c.png"}, {"file_name": "å/ä.png"}]}', "utf-8-sig"),
    ],
)
def test_lists_name_the_images_and_their_order(photos, tmp_path, name, text, encoding):
    (tmp_path / "å").mkdir()
    for photo, copy in zip(photos, ("å/ä.png", "b c.png", "unlisted.png"), strict=False):
        shutil.copy(photo, tmp_path / copy)
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert_are(stored(tmp_path, images=tmp_path / name), photos[1::-1])


def test_a_coco_file_finds_its_images_where_coco_keeps_them(photos, tmp_path):
    shutil.copytree(photos[0].parent, tmp_path / "val2017")
    coco = tmp_path / "annotations/instances_val2017.json"
    coco.parent.mkdir()
    coco.write_text(json.dumps({"images": [{"file_name": photos[3].name}]}))
    assert_are(stored(tmp_path, images=coco), [photos[3]])


def test_scrfds_config_names_its_validation_images(photos, tmp_path):
    data = {"val": {"type": "RetinaFaceDataset", "img_prefix": str(photos[0].parent)}}
    text = scrfd.config_text(scrfd.model_config(), data=data)
    checkpoint = scrfd.save(tmp_path / "model.pth", config=text)
    assert (
        graphport.write_dataset(checkpoint, tmp_path / "a", format="vacc-npz", size=32).count == 12
    )


def test_with_labels_only_annotated_images_are_used(photos, tmp_path):
    table = tmp_path / "labels.csv"
    table.write_text(f"{photos[4].name},0\n{photos[2].name},1\n")
    options = {"images": photos[0].parent, "annotations": table}
    assert_are(stored(tmp_path, **options), [photos[4], photos[2]])
    table.write_text("other.png,0\n")
    with pytest.raises(RequestError, match="None of the images that"):
        stored(tmp_path, **options)
    with pytest.raises(RequestError, match="--annotations needs the one folder"):
        stored(tmp_path, annotations=table)


def test_two_inputs_are_both_stored_or_refused(tmp_path):
    model, arrays, feeds = write_two_inputs(tmp_path)
    graphport.write_dataset(model, tmp_path / "two.h5", format="tensorrt-h5", images=arrays)
    for group, name in (("input", "pixels"), ("texts", "texts")):
        samples = read_h5(tmp_path / "two.h5", f"calib_data/end2end/{group}")
        np.testing.assert_array_equal(samples, [feed[name] for feed in feeds])
    back = {"calibration": tmp_path / "two.h5"}
    graphport.write_dataset(model, tmp_path / "npz", format="vacc-npz", **back)
    np.testing.assert_equal(read_npz(tmp_path / "npz"), feeds)
    with pytest.raises(RequestError, match=r"holds one input[^$]*vacc-npz"):
        graphport.write_dataset(model, tmp_path / "one.h5", format="vacc-h5", **back)
    assert not (tmp_path / "one.h5").exists()


def test_a_model_with_run_time_texts_stores_their_features(photos, tmp_path):
    checkpoint = yolo_world.save(tmp_path / "world.pth")
    options = {"texts": "cat,dog", "runtime_texts": True, "images": photos[:2]}
    graphport.write_dataset(checkpoint, tmp_path / "set.h5", format="tensorrt-h5", **options)
    images, texts = (
        read_h5(tmp_path / "set.h5", f"calib_data/end2end/{name}")
        for name in ("input", "text_features")
    )
    assert (len(images), images[0].shape, len(texts)) == (2, (1, 3, 96, 96), 2)
    assert np.linalg.norm(texts[0][0, :2], axis=1) == pytest.approx([1, 1])
    assert not np.allclose(*texts[0][0, :2])
    assert sorted(os.listdir(tmp_path)) == ["set.h5", "world.pth"]


def test_a_plugin_adds_a_format(install, photos, tmp_path):
    install("levels", source=TEXT_FORMAT)
    path = write(tmp_path / "levels.txt", "levels", images=photos[:2]).path
    assert path.read_text().split()[1:] == [f"{fed(photo).mean():.2f}" for photo in photos[:2]]
    assert [sample.dtype for sample in stored(tmp_path, calibration=path)] == [np.float32] * 2


@pytest.mark.parametrize("format", ["vacc-h5", "vacc-npz"])
def test_an_earlier_set_is_replaced_whole_or_not_at_all(photos, tmp_path, format):
    output = tmp_path / "sets/set"
    write(output, format, images=photos[:4])
    before = contents(output.parent)
    later = write_h5(
        tmp_path / "nan.h5", "calib_data/input", [fed(photos[0]), fed(photos[1]) * np.nan]
    )
    with pytest.raises(RequestError, match="Sample 1 "):
        write(output, format, calibration=later)
    assert (contents(output.parent), os.listdir(output.parent)) == (before, ["set"])
    write(output, format, images=photos[5])
    assert_are(READERS[format](output), [photos[5]])


def test_nothing_else_is_ever_replaced(photos, tmp_path):
    (tmp_path / "arrays").mkdir()
    np.savez(tmp_path / "arrays/000000.npz", images=np.zeros(1))
    (tmp_path / "notes.h5").write_text("mine")
    write_h5(tmp_path / "weights.h5", "layers", [np.zeros(1)])
    write(tmp_path / "own.h5", images=photos[0])
    before = contents(tmp_path)
    for name, format, message in [
        ("arrays", "vacc-npz", "other than an earlier vacc-npz"),
        ("arrays", "vacc-h5", "is a folder"),
        ("notes.h5", "vacc-h5", "other than an earlier"),
        ("notes.h5", "vacc-npz", "is a file"),
        ("notes.h5/below.h5", "vacc-h5", "below the file"),
        ("weights.h5", "vacc-h5", "other than an earlier"),
        ("own.h5", "tensorrt-h5", "other than an earlier"),
    ]:
        with pytest.raises(RequestError, match=message):
            write(tmp_path / name, format, images=photos[0])
    with pytest.raises(RequestError, match="would replace the input"):
        write(tmp_path / "own.h5", calibration=tmp_path / "own.h5", count=1)
    assert contents(tmp_path) == before


def test_bad_requests_write_nothing(photos, tmp_path):
    (tmp_path / "empty").mkdir()
    lists = {
        "gone.txt": f"{photos[0]}\nabsent.png\n",
        "elsewhere.txt": "absent.png\n",
        "stray.txt": f"{photos[0]}\nwhat is this\n",
        "blank.txt": "\n",
        "other.json": '{"images": 3}',
    }
    for name, text in lists.items():
        (tmp_path / name).write_text(text)
    for options, message in [
        ({}, "needs images, and none were given"),
        ({"images": tmp_path / "empty"}, "no images in"),
        ({"images": tmp_path / "absent"}, "no file or folder"),
        ({"images": tmp_path / "gone.txt"}, "1 of the 2 images .* are missing"),
        ({"images": tmp_path / "elsewhere.txt"}, "were not found"),
        ({"images": tmp_path / "stray.txt"}, "line 2"),
        ({"images": tmp_path / "blank.txt"}, "names no image"),
        ({"images": tmp_path / "other.json"}, "not a COCO"),
        ({"images": photos[0], "format": "hdf5"}, "the format 'hdf5'[^$]*vacc-h5"),
        ({"images": photos[0], "format": None}, "No format"),
        ({"images": photos[0], "count": 0}, "--count cannot be"),
        ({"images": photos[0], "precision": "int8"}, "option 'precision' for `dataset`"),
        ({"images": photos[0], "config": "a.py"}, "--config does not apply"),
    ]:
        with pytest.raises(RequestError, match=message):
            write(tmp_path / "out/set.h5", **options)
    assert not (tmp_path / "out").exists()


GOOD = np.zeros((1, 3, 64, 64), np.float32)


@pytest.mark.parametrize(
    ("group", "arrays", "message"),
    [
        ("data", [GOOD], "not a calibration set[^$]*/calib_data/input/<index>"),
        ("calib_data/partition0/input", [GOOD], "not a calibration set"),
        ("calib_data/input", [], "holds no samples"),
        ("calib_data/input", {0: GOOD, 2: GOOD}, "has no sample 1"),
        ("calib_data/other", [GOOD], "has the inputs other, and the model takes images"),
        ("calib_data/input", [GOOD[0]], r"is float32 \[3, 64, 64\], and the model takes"),
        ("calib_data/input", [GOOD, GOOD[:, :, :32]], r"Sample 1 .* \[1, 3, 32, 64\]"),
        ("calib_data/input", [GOOD.astype("S4")], "and the model takes"),
        ("calib_data/end2end/input", [GOOD, GOOD + np.nan], "Sample 1 .* NaN"),
    ],
)
def test_a_wrong_calibration_file_is_refused(tmp_path, group, arrays, message):
    with pytest.raises(RequestError, match=message):
        stored(tmp_path, calibration=write_h5(tmp_path / "in.h5", group, arrays))
    assert os.listdir(tmp_path) == ["in.h5"]


def test_damaged_sets_and_pickles_are_refused(photos, tmp_path):
    path = write(tmp_path / "cut.h5", images=photos[:2]).path
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(RequestError, match="is damaged"):
        stored(tmp_path, calibration=path)
    (tmp_path / "npz").mkdir()
    np.savez(tmp_path / "npz/0.npz", images=np.array([print], object))
    with pytest.raises(RequestError, match=r"0\.npz holds no arrays of numbers"):
        stored(tmp_path, calibration=tmp_path / "npz")
