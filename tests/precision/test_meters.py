"""The budget's metrics, beside pycocotools and beside simulated labels."""

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from graphport.plugin import Request
from graphport_vision import Classifier, Detections, Preprocess, Segmenter
from graphport_vision._classification.metrics import ClassificationMeter
from graphport_vision._classification.task import ClassificationAdapter
from graphport_vision._detection import average_precision
from graphport_vision._detection.average_precision import Objects
from graphport_vision._segmentation.metrics import SegmentationMeter
from graphport_vision._segmentation.task import SegmentationAdapter

WORLDS = 20
LIMITS = np.linspace(0.5, 0.95, 10)
PREPROCESS = Preprocess(
    size=(32, 32), resize="stretch", color_order="RGB", mean=(0, 0, 0), std=(1, 1, 1)
)


def boxes_in(random, count):
    corners = random.uniform(0, 600, (count, 2))
    return np.hstack([corners, corners + random.uniform(20, 80, (count, 2))])


def moved(random, boxes, share):
    return boxes + np.tile(boxes[:, 2:] - boxes[:, :2], 2) * random.normal(0, share, boxes.shape)


def detections(boxes, scores, labels):
    order = np.argsort(-scores)
    return Detections(boxes=boxes[order], scores=scores[order], labels=labels[order])


def ap(truths, results, times=None):
    tallies = [
        average_precision.tally(*pair, LIMITS, 100) for pair in zip(truths, results, strict=True)
    ]
    score = average_precision.scorer(tallies, soft=truths[0].probabilities is not None)
    return score(np.ones(len(truths)) if times is None else np.array(times))


def coco_ap(truths, results):
    def entry(image, box, label):
        bbox = [*box[:2], *(box[2:] - box[:2])]
        return {"image_id": image, "bbox": bbox, "category_id": int(label), "area": 1}

    objects = [
        entry(image, box, label) | {"iscrowd": int(crowd)}
        for image, each in enumerate(truths)
        for box, label, crowd in zip(each.boxes, each.labels, each.crowds, strict=True)
    ]
    found = [
        entry(image, box, label) | {"score": score}
        for image, each in enumerate(results)
        for box, label, score in zip(each.boxes, each.labels, each.scores, strict=True)
    ]
    ground = COCO()
    ground.dataset = {
        "info": {},
        "images": [{"id": image} for image in range(len(truths))],
        "categories": [{"id": label} for label in range(4)],
        "annotations": [each | {"id": number} for number, each in enumerate(objects, 1)],
    }
    ground.createIndex()
    evaluation = COCOeval(ground, ground.loadRes(found), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return 100 * evaluation.stats[0]


@pytest.mark.parametrize("seed", range(3))
def test_ap_with_labels_is_cocos_also_for_a_bootstrap_draw(seed):
    random = np.random.default_rng(seed)
    truths, results = [], []
    for count in (0, 3, 12, 30, 7):
        boxes, labels = boxes_in(random, count), random.integers(0, 3, count)
        truths.append(Objects(boxes, labels, crowds=random.random(count) < 0.15))
        found = np.vstack([moved(random, np.tile(boxes, (2, 1)), 0.08), boxes_in(random, 5)])
        named = np.concatenate([labels, labels, random.integers(0, 4, 5)])
        results.append(detections(found, random.random(len(found)), named))
    assert ap(truths, results) == pytest.approx(coco_ap(truths, results), abs=1e-4)
    drawn = [1, 1, 3, 3, 3]
    wanted = coco_ap([truths[n] for n in drawn], [results[n] for n in drawn])
    assert ap(truths, results, [0, 2, 0, 3, 0]) == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize("noise", [0.01, 0.03, 0.08])
def test_the_estimate_follows_the_labelled_drop_where_plain_ap_overstates_it(noise):
    """In a world where a box's chance is true, and true boxes scatter as the estimate assumes."""
    random = np.random.default_rng(0)
    real, guessed, own, before, after = [], [], [], [], []
    for _ in range(60):
        boxes, scores, labels = boxes_in(random, 16), random.random(16), np.zeros(16, int)
        for there in random.random((WORLDS, 16)) < scores:
            real.append(Objects(moved(random, boxes, 0.07)[there], labels[there]))
        guessed.append(Objects(boxes, labels, scores))
        own.append(Objects(boxes[scores > 0.3], labels[scores > 0.3]))
        before.append(detections(boxes, scores, labels))
        shaken = scores + random.normal(0, noise, 16)
        after.append(detections(moved(random, boxes, noise), shaken, labels))
    estimate, plain = (ap(truths, before) - ap(truths, after) for truths in (guessed, own))
    first, second = ([each for each in side for _ in range(WORLDS)] for side in (before, after))
    labelled = ap(real, first) - ap(real, second)
    assert estimate == pytest.approx(labelled, abs=0.4, rel=0.15)
    assert plain > 2 * labelled


def drop(meter, before, after):
    feeds = {"images": np.zeros((1, 3, 32, 32), np.float32)}
    truth = meter.guess({"logits": before}, feeds, None)
    tallies = (meter.tally(truth, meter.read({"logits": x}, feeds, None)) for x in (before, after))
    first, second = (meter.scorer([tally])(np.ones(1)) for tally in tallies)
    return first - second


def test_a_classifier_pays_for_a_clear_answer_and_not_for_a_tie():
    description = Classifier(preprocess=PREPROCESS, outputs="raw").as_json()
    meter = ClassificationMeter(ClassificationAdapter(description, "abc", Request()), Request())
    swapped = np.float32([[0, 9, 0]])
    assert drop(meter, np.float32([[5, 4.99, 0]]), swapped) < 1
    assert drop(meter, np.float32([[5, 0, 0]]), swapped) > 95
    assert drop(meter, np.float32([[5, 0, 0]]), np.float32([[np.nan] * 3])) > 95


def test_a_segmenter_pays_for_clear_pixels_and_not_for_ties():
    description = Segmenter(preprocess=PREPROCESS).as_json()
    meter = SegmentationMeter(SegmentationAdapter(description, "ab", Request()), Request())
    lead = np.tile(np.float32([9] * 12 + [0.01] * 4 + [-0.01] * 4 + [-9] * 12), (32, 1))

    def logits(lead):
        return np.stack([lead, np.zeros_like(lead)])[None]

    assert abs(drop(meter, logits(lead), logits(lead + 0.05))) < 1
    assert drop(meter, logits(lead), logits(np.roll(lead, 8, 1))) > 30
