"""What every task promises, on a thin model of each: verified, typed, drawn, and able to fail."""

import copy
import json
import shutil
import sys
from dataclasses import replace

import cv2
import jsonschema
import numpy as np
import pytest
import torch
from onnx.numpy_helper import from_array, to_array

import graphport
from graphport.plugin import Contract, load_plugins, open_bundle
from graphport_openmmlab import _loader
from openmmlab.tiny import MODELS
from support import PHOTOS, ROOT
from support.clients import assert_same_results, fed_by_client, run_python
from support.reduced import crops
from support.running import cli, cli_json, declared, operators, output_of, run_onnx, statuses

pytestmark = pytest.mark.filterwarnings("ignore")

BOXES = ["num_dets", "boxes", "scores", "labels"]
TENSORS = {
    "faster-rcnn": ["images", *BOXES],
    "mask-rcnn": ["images", *BOXES, "masks"],
    "rtmdet-ins": ["images", *BOXES, "masks"],
    "solov2": ["images", *BOXES, "masks"],
    "detr": ["images", "image_sizes", *BOXES],
    "dino": ["images", "image_sizes", *BOXES],
    "rotated-retinanet": ["images", *BOXES],
    "oriented-rcnn": ["images", *BOXES],
    "rtmpose": ["images", "keypoints", "keypoint_scores"],
    "heatmap": ["images", "keypoints", "keypoint_scores"],
    "yolox-pose": ["images", *BOXES, "keypoints", "keypoint_scores"],
    "panoptic-fpn": ["images", *BOXES, "stuff_logits", "masks"],
    "mask2former": ["images", "query_logits", "query_masks"],
    "dbnet": ["images", "text_map"],
    "crnn": ["images", "character_scores"],
    "gliding-vertex": ["images", *BOXES],
    "psenet": ["images", "text_map"],
    "panet": ["images", "text_map"],
    "textsnake": ["images", "text_map"],
    "text-mask-rcnn": ["images", *BOXES, "masks"],
    "sar": ["images", "image_sizes", "character_scores"],
}
#: Each is of a task, or a way of verifying, that no other has.
USUAL = (
    "mask-rcnn",
    "detr",
    "rotated-retinanet",
    "rtmpose",
    "yolox-pose",
    "mask2former",
    "dbnet",
    "crnn",
)


def models(*names, usual=USUAL):
    marked = [
        pytest.param(n, marks=() if n in usual else pytest.mark.long) for n in names or TENSORS
    ]
    return pytest.mark.parametrize("name", marked)


@pytest.fixture(scope="module")
def photo():
    return cv2.resize(cv2.imread(str(PHOTOS[0])), (256, 192))


def assert_alike(first, second):
    if isinstance(first, dict):
        assert first.keys() == second.keys()
        first, second = list(first.values()), list(second.values())
    if isinstance(first, list):
        assert len(first) == len(second)
        for pair in zip(first, second, strict=True):
            assert_alike(*pair)
    else:
        assert first == (pytest.approx(second, abs=0.01) if isinstance(first, float) else second)


@models()
def test_a_model_is_verified_and_has_its_tasks_tensors(name, tiny_bundle):
    bundle = tiny_bundle(name)
    assert set(statuses(bundle).values()) == {"passed"}
    assert list(declared(bundle.model)) == TENSORS[name]
    results = next(check for check in bundle.manifest.checks if check.name == "results")
    assert "all results agree" in results.detail


@models()
def test_the_report_and_the_schema_know_the_task(name, tiny_bundle):
    bundle = tiny_bundle(name)
    assert bundle.file("report.html").read_text().count("<img") == 2 * len(PHOTOS)
    schema = json.loads((ROOT / "docs/reference/manifest.schema.json").read_text())
    jsonschema.validate(json.loads(bundle.file("manifest.json").read_text()), schema)


@models()
def test_the_python_client(name, tiny_bundle, out):
    bundle = tiny_bundle(name)
    cli("client", bundle.path, "-o", out)
    if bundle.manifest.task == "detection":
        assert_same_results(run_python(out, PHOTOS[1:2]), bundle)
        output_of(sys.executable, out / "self_test.py")
        return
    adapter = open_bundle(load_plugins(), bundle, "load", {}).adapter
    if bundle.manifest.task == "super-resolution":  # its client takes a part of the usual size
        size = {"size": bundle.manifest.description["preprocess"]["size"]}
        adapter = open_bundle(load_plugins(), bundle, "load", size).adapter
    fed, made = adapter.feed(adapter.prepare(PHOTOS[1])), fed_by_client(out, PHOTOS[1])
    assert made.keys() == fed.keys()
    for key in fed:  # a warp's matrix may round otherwise, which tips a few pixels
        assert np.mean(np.abs(made[key] - fed[key]) > 1e-5) < 0.01


@models()
def test_a_black_image_gives_the_same_alone_and_beside_a_photo(name, tiny_bundle, photo):
    with graphport.load(tiny_bundle(name)) as predict:
        full, black = predict([photo, np.zeros_like(photo)])
        assert_alike(predict(photo).to_json(), full.to_json())
        assert len(predict(np.zeros_like(photo)).lines()) == len(black.lines())
    assert full.to_json() != black.to_json()
    json.dumps(black.to_json(), allow_nan=False)


@models(
    "mask-rcnn",
    "rtmdet-ins",
    "solov2",
    "detr",
    "rotated-retinanet",
    "oriented-rcnn",
    "yolox-pose",
    "mask2former",
    usual=("mask-rcnn", "yolox-pose"),
)
def test_an_image_with_nothing_in_it_beside_one_with_something(name, tiny_bundle, photo, out):
    """Seeded weights see things anywhere, so the threshold is put between two images' best."""
    images = [photo, np.zeros_like(photo)]
    threshold, counts = 1.0, [0, 0]
    if name != "mask2former":
        best = [each.scores.max(initial=0) for each in graphport.load(tiny_bundle(name))(images)]
        threshold, counts = float(np.mean(best)), [each > np.mean(best) for each in best]
    bundle = graphport.convert(tiny_bundle(name).path, out, score_threshold=threshold)
    assert bundle.verified
    with graphport.load(bundle) as predict:
        for results in (predict(images), list(map(predict, images))):
            assert [len(each) > 0 for each in results] == counts
            assert results[counts.index(False)].lines() == ["nothing found"]


@models(usual=("rotated-retinanet",))
def test_run_prints_and_draws(name, tiny_bundle, photo, tmp_path):
    cv2.imwrite(str(path := tmp_path / "photo.png"), photo)
    shown = ("--min-score", 0) if "num_dets" in TENSORS[name] and "panoptic" not in name else ()
    (printed,) = cli_json("run", tiny_bundle(name).path, path, "--draw", tmp_path / "drawn", *shown)
    del printed["image"]
    assert_alike(printed, graphport.load(tiny_bundle(name))(path).to_json())
    assert (cv2.imread(str(tmp_path / "drawn/photo.png")) != photo).any()


@models(usual=("detr", "rtmpose", "dbnet", "crnn"))
def test_a_changed_weight_fails_verification(name, tiny_bundle, out):
    def spoil(graph, conversion):
        graph = copy.deepcopy(graph)
        first = next(node.input[1] for node in graph.graph.node if node.op_type == "Conv")
        tensor = next(each for each in graph.graph.initializer if each.name == first)
        tensor.CopyFrom(from_array(to_array(tensor) * np.float32(1.02), first))
        return graph

    contract = Contract(name="spoilt", summary="", attach=spoil, read=lambda outputs, *_: outputs)
    with pytest.raises(graphport.VerificationError, match="The network check failed"):
        graphport.convert(tiny_bundle(name).path, out, contract=contract)


@pytest.mark.parametrize(
    ("name", "keys", "value"),
    [
        ("mask-rcnn", "decoding.masks.threshold", 0.6),
        ("rtmpose", "warp.padding", 1.2),
        pytest.param("mask2former", "least_share", 1.0, marks=pytest.mark.long),
        ("dbnet", "outlining.growth", 1.2),
        ("crnn", "merges_repeats", False),
        pytest.param("panoptic-fpn", "least_stuff", 10**6, marks=pytest.mark.long),
        pytest.param("psenet", "outlining.text_threshold", 0.6, marks=pytest.mark.long),
        pytest.param("panet", "outlining.reach", 0.5, marks=pytest.mark.long),
        pytest.param("textsnake", "outlining.growth", 1.5, marks=pytest.mark.long),
        pytest.param("heatmap", "codec.blur", 3, marks=pytest.mark.long),
    ],
)
def test_a_wrong_step_on_the_host_fails_verification(
    name, keys, value, tiny_checkpoint, monkeypatch, out
):
    def misread(*arguments, load=_loader._load):
        model = load(*arguments)
        *path, last = keys.split(".")
        part = description = copy.deepcopy(model.description)
        for key in path:
            part = part[key]
        part[last] = value
        return replace(model, description=description)

    monkeypatch.setattr(_loader, "_load", misread)
    with pytest.raises(graphport.VerificationError, match="results"):
        graphport.convert(tiny_checkpoint(name), out, cache=False, **MODELS[name].options)


def test_rounding_may_tip_a_cell_of_attention_in_the_source(tiny_checkpoint, monkeypatch, out):
    """At the stock size, some cell is always that close to the cut."""
    traces = []

    def tipping(*arguments, load=_loader._load):
        model = load(*arguments)

        def reference(*inputs):
            traces.append(model.reference(*inputs))
            if len(traces) == 2:  # the run with noise
                logits = traces[-1].maps["attention_0"]
                logits.flat[np.abs(logits).argmin()] *= -1
            return traces[-1]

        return replace(model, reference=reference)

    monkeypatch.setattr(_loader, "_load", tipping)
    options = MODELS["mask2former"].options
    assert graphport.convert(tiny_checkpoint("mask2former"), out, cache=False, **options).verified
    assert np.array_equal(traces[0].input, traces[1].input)


def test_rounding_decides_between_queries_that_are_all_but_equal(tiny_checkpoint, tmp_path, out):
    stored = torch.load(tiny_checkpoint("mask2former"))
    for name in ("query_embed", "query_feat"):
        queries = stored["state_dict"][f"panoptic_head.{name}.weight"]
        queries[1::2] = queries[::2] * (1 + 1e-6)
    stored["state_dict"]["panoptic_head.cls_embed.bias"][0] += 100  # stuff would be merged
    torch.save(stored, twins := tmp_path / "twins.pth")
    bundle = graphport.convert(twins, out, **MODELS["mask2former"].options)
    assert statuses(bundle)["results"] == "passed"
    assert "left out" not in "".join(each.detail for each in bundle.manifest.checks)


@models(usual=("mask2former",))
def test_a_moved_bundle_verifies_without_its_source(name, tiny_bundle, tmp_path):
    shutil.copytree(tiny_bundle(name).path, tmp_path / "moved")
    assert "failed" not in cli("verify", tmp_path / "moved").stdout


@models(
    "faster-rcnn",
    "mask-rcnn",
    "rtmdet-ins",
    "dino",
    "rotated-retinanet",
    "oriented-rcnn",
    "yolox-pose",
    "heatmap",
    "panoptic-fpn",
    usual=(),
)
@pytest.mark.parametrize("options", [{"outputs": "raw"}, {"embed_preprocess": True}])
def test_another_form_gives_the_same(name, options, tiny_bundle, photo, out):
    again = graphport.convert(tiny_bundle(name).path, out, **options)
    assert again.verified
    # In the input's proportions: padding has a colour that bytes would round.
    photo = cv2.resize(photo, (256 if name == "dino" else 288, 192))
    first, second = (graphport.load(each)(photo).to_json() for each in (tiny_bundle(name), again))
    for each in (*first.get("detections", ()), *second.get("detections", ())):
        each.pop("mask", None)  # rounding moves single pixels, and verification has compared them
    assert_alike(first, second)


@models("mask-rcnn", "yolox-pose", usual=())
def test_nms_inside_a_network_can_be_made_of_plain_operators(
    name, tiny_bundle, tiny_checkpoint, photo, out
):
    plain = graphport.convert(
        tiny_checkpoint(name), out, nms="plain", batch="1..3", **MODELS[name].options
    )
    assert plain.verified
    assert "NonMaxSuppression" in operators(tiny_bundle(name).model) - operators(plain.model)
    assert_alike(*(graphport.load(each)(photo).to_json() for each in (tiny_bundle(name), plain)))


# Seeded weights make YOLOX-Pose so touchy that its search takes ten minutes.
@models(*sorted(TENSORS.keys() - {"yolox-pose"}), usual=())
def test_the_budget_measures_every_task(name, tiny_bundle, tmp_path, out):
    images = crops(tmp_path / "crops", 12)
    bundle = graphport.convert(
        tiny_bundle(name).path,
        out,
        precision="fp16",
        images=images,
        batch=1,
        max_drop=30,
        min_share=0,
    )
    assert statuses(bundle)["budget"] in ("passed", "not run")
    assert bundle.manifest.precision == "fp16"


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("mask-rcnn", {"iou_threshold": 0.9}, "does its own NMS"),
        ("mask-rcnn", {"full_size_masks": True}, "spans its own box"),
        ("mask-rcnn", {"nms": "plain"}, "checkpoint itself"),
        ("rotated-retinanet", {"nms": "standard"}, "takes no rotated boxes"),
        ("rtmpose", {"size": 128}, "256x192 and no other"),
        ("mask2former", {"iou_threshold": 0.5}, "has no NMS"),
        ("dbnet", {"outputs": "final"}, "results are made on the host"),
        ("crnn", {"size": "dynamic"}, r"height of 32(.|\n)*32x32..32x1024"),
        ("crnn", {"embed_preprocess": True}, "takes grey"),
    ],
)
def test_what_a_model_cannot_do_is_refused(name, options, message, tiny_bundle, out):
    with pytest.raises(graphport.RequestError, match=message):
        graphport.convert(tiny_bundle(name).path, out, **options)


@pytest.mark.long
def test_swins_windows_follow_the_size_and_the_batch(tiny_bundle):
    assert tiny_bundle("swin").verified


def test_a_detr_keeps_each_image_of_a_batch_to_its_own_size(tiny_bundle):
    images = np.random.default_rng(0).standard_normal((2, 3, 96, 128), np.float32)
    images[1] = images[0]
    found = run_onnx(tiny_bundle("detr").model, images, np.array([[96, 128], [96, 40]], np.int32))
    assert found["boxes"][1, :, 2].max() <= 40 < found["boxes"][0, :, 2].max()
    assert np.abs(found["scores"][0] - found["scores"][1]).max() > 1e-3


def test_a_top_down_model_takes_boxes_or_a_detector(tiny_bundle, photo):
    pose, detector = tiny_bundle("rtmpose"), tiny_bundle("mask-rcnn")
    found = graphport.load(detector)(photo)
    boxes = found.boxes[
        (found.labels == found.labels[0]) & (found.boxes[:, 2:] > found.boxes[:, :2]).all(1)
    ]
    chained = graphport.load(
        pose, detector=detector.path, detector_class=found.names[0], detector_score=0
    )(photo)
    with graphport.load(pose) as predict:
        singly = [predict(photo, boxes=box).keypoints[0] for box in boxes]
        assert predict(photo, boxes=[]).lines() == ["nothing found"]
    assert len(singly) > 1
    np.testing.assert_allclose(chained.keypoints, singly, atol=0.01)
