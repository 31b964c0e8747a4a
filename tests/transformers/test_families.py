"""Seeded models of each family, against the pipelines of transformers."""

import cv2
import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import graphport
from support import PHOTOS, pretrained
from support.running import cli, cli_json
from support.samples import write_images
from support.seeded import assert_same_detections

PICTURE = Image.open(PHOTOS[1]).convert("RGB").crop((0, 0, 301, 214))
IMAGE = np.array(PICTURE)[..., ::-1].copy()


def long(*values):
    return [pytest.param(each, marks=pytest.mark.long) for each in values]


def both(family, task, folder, **options):
    """Our predictor, and their pipeline."""
    source = pretrained.save(family, folder)
    bundle = graphport.convert(source, folder / "out", **options)
    assert bundle.verified
    processor = transformers.AutoImageProcessor.from_pretrained(source, backend="pil")
    return graphport.load(bundle), transformers.pipeline(
        task, str(source), image_processor=processor
    )


def assert_listed(listed, found):
    boxes = [list(each["box"].values()) for each in listed]
    labels = [found.class_names.index(each["label"]) for each in listed]
    # The pipeline cuts the fractions off its boxes.
    assert_same_detections(boxes, [each["score"] for each in listed], labels, found, pixels=1.01)


@pytest.mark.parametrize("family", ["resnet", *long("vit")])
def test_classes(family, tmp_path):
    predict, pipeline = both(family, "image-classification", tmp_path)
    found, listed = predict(IMAGE), pipeline(PICTURE)
    assert found.names == [each["label"] for each in listed]
    np.testing.assert_allclose(found.scores, [each["score"] for each in listed], atol=1e-4)


@pytest.mark.parametrize(
    "family", ["detr", "rt-detr-v2", *long("yolos", "rt-detr", "d-fine", "rf-detr")]
)
def test_detections(family, tmp_path):
    predict, pipeline = both(
        family, "object-detection", tmp_path, score_threshold=0.1, batch="1..2"
    )
    assert_listed(pipeline(PICTURE, threshold=0.1), predict(IMAGE))


def test_queries_that_are_all_tied(tmp_path, out):
    """transformers' own initial weights give every cell one score, so each runtime takes others."""
    architecture, config, processor = pretrained.FAMILIES["rt-detr-v2"]()
    torch.manual_seed(0)
    for part in (getattr(transformers, architecture)(config), processor):
        part.save_pretrained(tmp_path / "tied")
    assert graphport.convert(tmp_path / "tied", out, score_threshold=0.01).verified
    cli("verify", out)


def test_a_mask_differs_only_at_the_borders_of_regions(tmp_path):
    predict, pipeline = both("segformer", "image-segmentation", tmp_path, outputs="raw")
    found = predict(IMAGE)
    for each in (listed := pipeline(PICTURE)):
        ours = found.mask == found.class_names.index(each["label"])
        assert np.mean(ours != (np.array(each["mask"]) > 0)) < 0.03
    assert len(listed) > 1


@pytest.mark.parametrize("family", ["dinov2", *long("dinov3")])
def test_embeddings(family, tmp_path):
    predict, pipeline = both(family, "image-feature-extraction", tmp_path)
    np.testing.assert_allclose(predict(IMAGE).embedding, pipeline(PICTURE, pool=True)[0], atol=1e-4)
    assert predict(IMAGE).similarity(predict(PHOTOS[0])) < predict(IMAGE).similarity(predict(IMAGE))
    cli("run", tmp_path / "out", PHOTOS[0], "--draw", tmp_path / "drawn")
    assert len(cli_json("run", tmp_path / "out", PHOTOS[0])[0]["embedding"]) == 32


def test_the_embedding_of_a_feature_map_is_its_mean(tmp_path):
    predict, pipeline = both("segformer-encoder", "image-feature-extraction", tmp_path)
    wanted = np.mean(pipeline(PICTURE)[0], (1, 2))
    np.testing.assert_allclose(predict(IMAGE).embedding, wanted, atol=1e-4)


def test_depth_and_its_score(tmp_path):
    predict, pipeline = both("depth-anything", "depth-estimation", tmp_path)
    wanted = pipeline(PICTURE)["predicted_depth"].numpy()
    np.testing.assert_allclose(predict(IMAGE).depth, wanted, atol=1e-3)

    metres = 1 / (0.02 * (wanted - wanted.min()) + 0.1)
    for name, depth in (
        ("images", None),
        ("right", metres),
        ("wrong", metres[::-1] * (1 + wanted % 1)),
    ):
        (tmp_path / name).mkdir()
        pixels = IMAGE if depth is None else (1000 * depth).astype(np.uint16)
        cv2.imwrite(str(tmp_path / name / "a.png"), pixels)
    command = ("eval", tmp_path / "out", "--images", tmp_path / "images", "--annotations")
    right, wrong = (cli_json(*command, tmp_path / name) for name in ("right", "wrong"))
    assert (right["delta1"], right["AbsRel"]) == (100, pytest.approx(0, abs=0.1))
    assert wrong["delta1"] < 90
    cli("run", tmp_path / "out", tmp_path / "images", "--draw", tmp_path / "drawn")


@pytest.mark.parametrize(("family", "metric"), [("dinov2", "cosine"), ("depth-anything", "delta1")])
@pytest.mark.long
def test_int8_is_held_to_the_tasks_own_metric(family, metric, tmp_path, out):
    source, images = pretrained.save(family, tmp_path), write_images(tmp_path / "images", 48)
    bundle = graphport.convert(source, out, precision="int8", images=images)
    assert bundle.verified
    assert metric in bundle.manifest.budget.model_dump_json()
    with pytest.raises(graphport.GraphportError, match=metric):
        graphport.convert(
            source, tmp_path / "strict", precision="int8", images=images, max_drop=1e-7
        )


def test_prompts_change_at_run_time(tmp_path):
    predict, pipeline = both(
        "owlvit", "zero-shot-object-detection", tmp_path, texts="a,b", runtime_texts=True
    )
    for texts in (["a cat"], ["cup", "a red cap", "b"]):
        inputs = pipeline.tokenizer(texts, padding=True, return_tensors="pt")
        with torch.no_grad():
            outputs = pipeline.model(
                **inputs, **pipeline.image_processor(PICTURE, return_tensors="pt")
            )
        (wanted,) = pipeline.image_processor.post_process_object_detection(
            outputs, 0.1, [IMAGE.shape[:2]]
        )
        found = predict(IMAGE, texts=texts)
        assert_same_detections(wanted["boxes"], wanted["scores"], wanted["labels"], found)
    with pytest.raises(graphport.RequestError, match="longer than the 32 tokens"):
        predict(IMAGE, texts=["x" * 31])


@pytest.mark.long
@pytest.mark.parametrize("family", pretrained.FAMILIES)
def test_the_dynamo_exporter(family, tmp_path, out):
    source = pretrained.save(family, tmp_path)
    options = {"score_threshold": 0.1} if family.startswith(("detr", "yolos")) else {}
    assert graphport.convert(source, out, exporter="dynamo", **options).verified


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("clip", {"batch": "dynamic"}),
        ("owlvit", {"texts": "a,b", "batch": "1..2"}),
        ("detr", {"size": "96x128", "embed_preprocess": True, "score_threshold": 0.1}),
        ("depth-anything", {"size": "70x98", "backend": "openvino"}),
        ("segformer", {"size": "96x160"}),
    ],
)
def test_other_options(family, options, tmp_path, out):
    assert graphport.convert(pretrained.save(family, tmp_path), out, **options).verified
