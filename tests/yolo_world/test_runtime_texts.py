import hashlib
import json
import os
import shutil

import numpy as np
import onnx
import pytest

import graphport
from graphport import RequestError
from support import PHOTOS, recipe, yolo_world
from support.running import cli, cli_json, declared, run_onnx, statuses

TWO, FIVE = ["cat", "dog"], ["person", "a red cup", "rocket", "café", "flag"]


@pytest.fixture(scope="module")
def flexible(world):
    options = {"runtime_texts": True, "batch": "dynamic", "texts": "one,two,three"}
    return graphport.convert(world, world.with_name("flexible"), **options)


@pytest.fixture
def no_torch(tmp_path):
    """An environment in which importing torch fails."""
    (tmp_path / "blocked").mkdir()
    (tmp_path / "blocked/torch.py").write_text("raise ImportError('no torch here')")
    return {"env": {**os.environ, "PYTHONPATH": str(tmp_path / "blocked")}}


def test_the_bundle_has_a_second_input_and_a_checked_encoder(flexible):
    assert declared(flexible.model)["text_features"] == ["batch", "texts", yolo_world.TEXT_WIDTH]
    assert statuses(flexible)["text encoder"] == "passed"
    assert set(graphport.load(flexible)(PHOTOS[0]).names) <= {"one", "two", "three"}


@pytest.mark.parametrize("texts", [TWO, FIVE], ids=len)
def test_new_prompts_equal_a_fixed_export_with_no_torch(texts, flexible, world, out, no_torch):
    fixed = graphport.load(graphport.convert(world, out, texts=texts, verify=False))(PHOTOS[:2])
    listed = cli_json("run", flexible.path, *PHOTOS[:2], "--texts", ",".join(texts), **no_torch)
    in_a_batch = graphport.load(flexible)(PHOTOS[:2], texts=texts)
    for expected, entry, found in zip(fixed, listed, in_a_batch, strict=True):
        rows = entry["detections"]
        assert len(rows) == 30
        assert [row["name"] for row in rows] == found.names == expected.names
        for boxes in (np.array([row["box"] for row in rows]), found.boxes):
            assert recipe.error(boxes, expected.boxes) < 1e-4
        for scores in (np.array([row["score"] for row in rows]), found.scores):
            assert recipe.error(scores, expected.scores) < 1e-4


def test_texts_for_one_call_leave_the_predictors_own(flexible):
    predictor = graphport.load(flexible, texts="cat,dog")
    before = predictor(PHOTOS[0])
    assert set(predictor(PHOTOS[0], texts=["a cup, full"]).names) == {"a cup, full"}
    assert predictor(PHOTOS[0]).to_json() == before.to_json()
    with pytest.raises(RequestError, match="no options for one call: size"):
        predictor(PHOTOS[0], size=96)


def test_each_image_of_a_batch_has_its_own_texts(flexible):
    network = flexible.file("source/network.onnx")
    images = np.random.default_rng(0).random((2, 3, 96, 96), np.float32)
    texts = np.stack([recipe.text_features(4, yolo_world.TEXT_WIDTH, name) for name in "ab"])
    alone = run_onnx(network, images[1:], texts[1:])
    for name, array in run_onnx(network, images, texts).items():
        assert recipe.error(array[1:], alone[name]) < 1e-4


def test_it_is_verified_and_converted_again_with_no_torch(flexible, out, no_torch):
    assert cli_json("verify", flexible.path, **no_torch)["verified"]
    cli(flexible.path, "-o", out, "--outputs", "raw", "--max-texts", "4", **no_torch)
    expected = graphport.load(flexible, texts=TWO)(PHOTOS[0])
    assert graphport.load(out, texts=TWO)(PHOTOS[0]).scores == pytest.approx(expected.scores)
    with pytest.raises(RequestError, match="5 texts, and this bundle takes up to 4"):
        graphport.load(out, texts=FIVE)


def test_a_wrong_encoder_fails_verification(flexible, tmp_path):
    copy = shutil.copytree(flexible.path, tmp_path / "copy")
    encoder = onnx.load(copy / "texts/encoder.onnx")
    next(node for node in encoder.graph.node if node.op_type == "Sigmoid").op_type = "Tanh"
    onnx.save(encoder, copy / "texts/encoder.onnx")
    manifest = json.loads((copy / "manifest.json").read_text())
    digest = hashlib.sha256((copy / "texts/encoder.onnx").read_bytes()).hexdigest()
    manifest["files"]["texts/encoder.onnx"] = digest
    (copy / "manifest.json").write_text(json.dumps(manifest))
    assert "The text encoder check failed" in cli("verify", copy, status=1).stderr


def test_with_no_tower_new_prompts_come_as_features(embeddings, tmp_path, out):
    source = yolo_world.save(tmp_path / "bare.pth", yolo_world.state_dict(tower=False))
    bundle = graphport.convert(source, out, text_embeddings=embeddings, runtime_texts=True)
    np.save(tmp_path / "two.npy", np.load(embeddings)[:2])
    found = graphport.load(bundle, texts=TWO, text_embeddings=tmp_path / "two.npy")(PHOTOS[0])
    assert set(found.names) == set(TWO)
    with pytest.raises(RequestError, match="no text encoder"):
        graphport.load(bundle, texts=TWO)


@pytest.mark.parametrize(
    ("texts", "cause"),
    [("", "is empty"), ("word " * 76, "77 tokens"), (["cat", " "], "takes none")],
)
def test_bad_texts_at_run_time(texts, cause, flexible):
    with pytest.raises(RequestError, match=cause):
        graphport.load(flexible, texts=texts)


def test_a_bundle_with_fixed_classes_takes_no_texts(detector):
    with pytest.raises(RequestError, match="classes are fixed"):
        graphport.load(detector, texts="cat")
    with pytest.raises(RequestError, match="no options for one call: texts"):
        graphport.load(detector)(PHOTOS[0], texts="cat")
