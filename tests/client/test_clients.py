"""`convert client` for each backend, its self-test, and its bad input."""

import json
import os
import shutil
import sys
from functools import cache

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

import graphport
from support import DATA, PHOTOS, reduced
from support.clients import LANGUAGES, assert_same_results, replacing, run_python
from support.devices import needs
from support.running import cli, cli_json, contents, forge, output_of

HOSTILE = [
    '"); abort(); /* \\',
    "</script><img src=x onerror=\"document.title='ran'\">${alert(1)}",
    "{{ 7*7 }} {% raw %} ??/ %s\n'''\u2028",
    "två 😀",
]


@pytest.fixture(scope="module")
def converted(detector, tmp_path_factory):
    @cache
    def convert(backend="onnxruntime", **options):
        out, fixed = tmp_path_factory.mktemp("bundle") / "out", {"size": "96x128", "batch": 1}
        return graphport.convert(detector.path, out, backend=backend, **fixed | options)

    return convert


def layers(*last):
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3, padding=1), *last).eval()


def classifier(out, preprocess=(), **options):
    rule = {"size": (32, 40), "mean": (100,) * 3, "std": (20,) * 3, **dict(preprocess)}
    module = layers(torch.nn.ReLU(), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    return graphport.convert(module, out, task="classification", preprocess=rule, **options)


@pytest.mark.parametrize(
    ("backend", "language"),
    [
        *(("onnxruntime", each) for each in LANGUAGES),
        *((backend, each) for backend in ("ncnn", "native") for each in ("python", "cpp")),
        *((backend, "python") for backend in ("openvino", "mnn", "litert")),
        pytest.param("executorch", "python", marks=[needs("executorch"), pytest.mark.long]),
    ],
)
def test_a_detector_on_each_backend(backend, language, converted, client, photos):
    bundle = converted(backend)
    program = client(bundle, language)
    assert_same_results(program.run(photos), bundle, pixels=0.5, score=1e-3, rows=0.95)
    assert program.self_test().count("passed") == len(PHOTOS) + 2


@pytest.mark.parametrize("language", ["python", pytest.param("cpp", marks=pytest.mark.long)])
@pytest.mark.parametrize("backend", ["ncnn", "native"])
@pytest.mark.parametrize("task", ["classification", "segmentation"])
def test_other_tasks_on_devices(task, backend, language, client, photos, out):
    if task == "classification":
        bundle = classifier(out, backend=backend, embed_preprocess=True)
    else:
        rule = {"size": (32, 48), "resize": "fit", "mean": (100,) * 3, "std": (20,) * 3}
        bundle = graphport.convert(layers(), out, task=task, preprocess=rule, backend=backend)
    program = client(bundle, language)
    assert_same_results(program.run(photos), bundle)
    program.self_test()


@pytest.mark.parametrize(
    "language", ["python", *(pytest.param(each, marks=pytest.mark.long) for each in LANGUAGES[1:])]
)
def test_padding_to_the_stride_and_a_fixed_batch(language, converted, client, photos):
    bundle = converted(size=160, pad_to_stride=True, batch=2, outputs="decoded")
    assert_same_results(client(bundle, language).run(photos), bundle, pixels=0.5, rows=0.95)


@pytest.mark.parametrize("language", LANGUAGES)
def test_names_stay_text_and_photos_lie_as_for_the_model(language, client, tmp_path):
    photo, exif = tmp_path / 'a "b" \\ <i>é.jpg', Image.Exif()
    exif[0x0112] = 6
    Image.open(PHOTOS[1]).save(photo, exif=exif)
    for upright in (True, False):
        rule = {"exif_orientation": upright, "resize": "fit"}
        bundle = classifier(tmp_path / str(upright), rule)
        forge(bundle, lambda manifest: manifest.update(labels=HOSTILE, name=HOSTILE[1]))
        program = client(bundle, language)
        assert_same_results(program.run([photo]), bundle, score=1e-5)
    if language == "javascript":
        program.page.fill("#lowest", "0")
        program.page.dispatch_event("#lowest", "change")
        shown = program.page.locator("#found li").all_text_contents()
        assert sorted(line.partition(" ")[2] for line in shown) == sorted(HOSTILE)
        assert program.page.locator("img").count() == 0


def test_the_page_draws_its_results_and_names_a_bad_file(converted, client, photos, tmp_path):
    program = client(converted(), "javascript")
    program.run(photos[1:2])
    program.page.fill("#lowest", "0")
    program.page.dispatch_event("#lowest", "change")
    read = "[...picture.getContext('2d').getImageData(0, 0, 110, 257).data]"
    drawn = np.reshape(program.page.evaluate(read), (257, 110, 4))[..., 2::-1]
    assert 0.05 < (drawn != cv2.imread(str(photos[1]))).any(2).mean() < 1
    (bad := tmp_path / "bad.jpg").write_text("no image")
    with pytest.raises(AssertionError, match="That failed"):
        program.run([bad])


@pytest.mark.parametrize("language", LANGUAGES[:2])
def test_a_bad_file_does_not_cost_the_others(language, converted, client, photos, tmp_path):
    (tmp_path / "empty.jpg").touch()
    (tmp_path / "cut.jpg").write_bytes(PHOTOS[0].read_bytes()[:9000])
    files = [
        *(tmp_path / f"{name}.jpg" for name in ("empty", "cut", "missing")),
        tmp_path,
        photos[0],
    ]
    entries = client(converted(), language).run(files, status=2)
    assert [list(each)[1] for each in entries] == ["error"] * 4 + ["detections"]


@pytest.mark.parametrize(
    ("language", "old", "new"),
    [
        ("python", "cv2.COLOR_BGR2RGB", "cv2.COLOR_BGRA2BGR"),
        ("python", "cv2.INTER_LINEAR", "cv2.INTER_NEAREST"),
        ("python", "offset_x, offset_y = left, top", "offset_x, offset_y = left, top + 1"),
        ("python", "points.tolist()", "points[:, ::-1].tolist()"),
        ("python", "return LABELS[label] if", "return 'x' if"),
        ("javascript", "[0, 1, 2].map", "[2, 1, 0].map"),
        ("javascript", "let offsetY = top", "let offsetY = top + 1"),
    ],
)
def test_the_self_test_finds_a_planted_fault(language, old, new, converted, client):
    name = "predict.py" if language == "python" else "predict.js"
    program = client(converted(), language, edit=replacing(name, old, new))
    assert "FAILED" in program.self_test(status=1)


@pytest.mark.parametrize(
    ("old", "new"),
    [("at.x1 + columns", "at.x1 + columns[::-1]"), ("mask.ravel()", "mask.ravel() & 1")],
    ids=["mirrored", "without its rarest class"],
)
def test_the_self_test_of_a_segmenter_finds_a_wrong_mask(old, new, lab, client, out):
    edit = replacing("predict.py", old, new)
    assert client(
        graphport.convert("painter:[{}, {}]", out, loader="lab-painter"), "python", edit=edit
    ).self_test(1)


def test_a_self_test_with_nothing_to_compare_is_not_run(converted, client, photos, tmp_path):
    bundle = converted(outputs="decoded", score_threshold=1)
    done = cli("client", bundle.path, "-o", tmp_path / "empty")
    assert "Add some with --images" in done.stderr
    assert "not run" in output_of(sys.executable, tmp_path / "empty/self_test.py", status=3)
    more = client(converted(), "python", "--images", photos[0].parent).self_test()
    assert more.count("passed") == len(PHOTOS) + 2 + len(photos)


@pytest.mark.parametrize("language", ["python", pytest.param("javascript", marks=pytest.mark.long)])
def test_int8(language, client, photos, tmp_path, out):
    images = reduced.crops(tmp_path / "crops")
    bundle = classifier(out, precision="int8", images=images, max_drop=50)
    program = client(bundle, language)
    assert_same_results(program.run(photos), bundle, score=1e-4 if language == "python" else 0.01)
    program.self_test()


def test_a_plain_graph_gets_what_run_prints_and_its_names_stay_text(tmp_path, out):
    name = "x\"'); raise SystemExit('ran"
    graphport.convert(torch.nn.Sigmoid(), out, example_inputs=torch.rand(2, 3), input_names=name)
    np.save(file := tmp_path / "x.npy", np.float32([[0, 1, np.nan]] * 2))
    assert "README.md" in cli_json("client", out)["files"]
    assert run_python(tmp_path / "out-python", [file]) == cli_json("run", out, file)
    assert "only a Python client" in cli("client", out, "--language", "cpp", status=2).stderr


OLD_SNIPPET = """
from dataclasses import replace
from graphport.plugin import hookimpl
from graphport_onnxruntime import _plugin

GRAPHPORT_API = 1
SNIPPET = '''
import onnxruntime
outputs = dict(zip(names, onnxruntime.InferenceSession("model.onnx").run(names, feeds)))
'''

@hookimpl
def graphport_backends():
    backend = next(_plugin.graphport_backends())
    yield replace(backend, name="mine", default=False, snippet=SNIPPET, client_templates=None)
"""


def test_a_snippet_that_runs_whole_in_the_models_folder(install, client, photos, out, monkeypatch):
    install("mine", source=OLD_SNIPPET)
    bundle = classifier(out, backend="mine")
    monkeypatch.chdir(photos[0].parent)
    assert_same_results(client(bundle, "python").run([each.name for each in photos]), bundle)
    refused = cli("client", out, "--language", "cpp", status=2).stderr
    assert "no C++ client for mine" in refused
    assert "native, ncnn, onnxruntime" in refused


def test_the_folder_stands_alone_and_edits_are_kept(own_detector, photos, tmp_path, out):
    out.mkdir()
    (out / "mine.txt").write_text("mine")
    for _ in range(2):
        cli("client", own_detector, "-o", out)
    written = contents(out)
    (out / "predict.py").write_text("edited")
    assert "--replace" in cli("client", own_detector, "-o", out, status=2).stderr
    assert (out / "predict.py").read_text() == "edited"
    cli("client", own_detector, "-o", out, "--replace")
    assert contents(out) == written
    assert not any(os.fsencode(tmp_path) in data for data in written.values())
    for place, message in (
        (own_detector / "app", "in the bundle"),
        (out / "mine.txt", "in the way"),
    ):
        assert message in cli("client", own_detector, "-o", place, status=2).stderr
    shutil.rmtree(own_detector)
    assert run_python(out.rename(tmp_path / "moved"), photos[:1])[0]["detections"]
    assert json.loads((tmp_path / "moved/labels.json").read_text()) == ["face"]


def test_a_changed_bundle_is_refused(own_detector, out):
    (own_detector / "model.onnx").write_bytes(b"other")
    assert "has changed" in cli("client", own_detector, "-o", out, status=2).stderr
    assert not out.exists()


def test_a_bundle_of_the_first_release(client, photos):
    bundle = DATA / "format1/bundle"
    program = client(bundle, "python")
    assert_same_results(program.run(photos), bundle)
    program.self_test()
