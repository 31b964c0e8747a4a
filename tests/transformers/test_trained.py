"""Trained models from the hub, against their pipelines. ``-rP`` prints the manual's figures."""

import numpy as np
import pytest
import transformers
from PIL import Image

import graphport
from support import PHOTOS, SHARED
from support.seeded import twins

pytestmark = pytest.mark.long
IMAGENET = [*PHOTOS, *sorted((SHARED / "data/images/imagenet_val").glob("*.JPEG"))]
COCO = [*PHOTOS, *sorted((SHARED / "data/images/coco_val2017/images").glob("*.jpg"))[:16]]


def convert(name, out):
    try:
        bundle = graphport.convert(name, out)
    except graphport.UnavailableError as error:
        pytest.skip(error.cause)
    assert bundle.verified
    return graphport.load(bundle)


def pipeline(task, name):
    """With its default processor, which resizes with torchvision and not with Pillow."""
    made = transformers.pipeline(task, name)
    return lambda path, **settings: made(Image.open(path).convert("RGB"), **settings)


@pytest.mark.parametrize("name", ["microsoft/resnet-50", "google/vit-base-patch16-224"])
def test_classifiers(name, out):
    predict, theirs = convert(name, out), pipeline("image-classification", name)
    pairs = [(predict(path), theirs(path)[0]) for path in IMAGENET]
    assert [ours.names[0] for ours, _ in pairs] == [best["label"] for _, best in pairs]
    gap = max(abs(ours.scores[0] - best["score"]) for ours, best in pairs)
    print(f"{len(pairs)} images, best scores within {gap:.4f}")
    assert gap < 0.02


def test_dinov2(out):
    name = "facebook/dinov2-small"
    predict, theirs = convert(name, out), pipeline("image-feature-extraction", name)
    pairs = [(predict(path).embedding, np.array(theirs(path, pool=True)[0])) for path in IMAGENET]
    least = min(a @ b / np.linalg.norm(a) / np.linalg.norm(b) for a, b in pairs)
    print(f"{len(pairs)} images, cosine from {least:.6f}")
    assert least > 0.9999


def test_detr(out):
    name = "facebook/detr-resnet-50"
    predict, places = convert(name, out), []
    processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
    theirs = transformers.pipeline("object-detection", name, image_processor=processor)
    for path in COCO:
        listed, found = theirs(Image.open(path).convert("RGB")), predict(path)
        assert len(found) == len(listed)
        boxes = np.reshape([list(each["box"].values()) for each in listed], (-1, 4))
        labels = [found.class_names.index(each["label"]) for each in listed]
        places += twins(boxes, [each["score"] for each in listed], labels, found, 1.01).tolist()
    print(f"{len(COCO)} images, {np.sum(np.array(places) >= 0)} of {len(places)} detections")
    assert min(places) >= 0


def test_owlvit_finds_what_its_prompts_name(out):
    predict, photos = convert("google/owlvit-base-patch32", out), {p.stem: p for p in PHOTOS}
    texts = ["a cat", "a human face", "a cup of coffee", "a spoon", "a giraffe"]
    assert set(predict(photos["coffee"], texts=texts).names) == {"a cup of coffee", "a spoon"}
    assert set(predict(photos["astronaut"], texts=texts).names) == {"a human face"}
    assert "a flag" in predict(photos["astronaut"], texts=["a dog", "a flag"]).names
