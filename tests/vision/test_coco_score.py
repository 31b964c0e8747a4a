"""AP beside pycocotools, on a coarse grid where scores and overlaps are often tied."""

import copy

import numpy as np
import pytest
from pycocotools import mask as run_lengths
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from graphport_vision._coco import CocoScore, box_ious, keypoint_similarities, mask_ious

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")

HEIGHT, WIDTH, MOST, SIGMAS = 24, 32, 6, np.array([0.2, 0.3, 0.4])


def thing(random, image):
    x, y, width, height = (2.0 * random.integers((0, 0, 3, 3), (3, 3, 7, 7))).tolist()
    points = np.column_stack([2.0 * random.integers(0, 4, (3, 2)), 2 * (random.random(3) < 0.5)])
    return {
        "image_id": image,
        "category_id": int(random.integers(3)),
        "bbox": [x, y, width, height],
        "area": width * height,
        "segmentation": [[x, y, x + width, y, x + width, y + height, x + 1, y + height - 2]],
        "keypoints": points.ravel().tolist(),
        "num_keypoints": int(np.count_nonzero(points[:, 2])),
        "iscrowd": int(random.random() < 0.15),
        "score": random.integers(1, 6) / 5,
    }


def add_image(score, kind, truths, found):
    def column(key):
        return np.array([each[key] for each in found])

    def similarity(rows, objects):
        if kind == "bbox":
            return box_ious(column("bbox")[rows], objects)
        if kind == "keypoints":
            points = column("keypoints").reshape(-1, 3, 3)[rows, :, :2]
            return keypoint_similarities(SIGMAS, points, objects)
        runs = (run_lengths.frPyObjects(found[r]["segmentation"], HEIGHT, WIDTH) for r in rows)
        return mask_ious((run_lengths.decode(r)[..., 0] for r in runs), (HEIGHT, WIDTH), objects)

    truths = [
        each
        | {"keypoints": np.reshape(each["keypoints"], (3, 3))}
        | {"ignore": kind == "keypoints" and not each["num_keypoints"]}
        for each in truths
    ]
    score.add(truths, column("category_id"), column("score"), column("area"), similarity)


@pytest.mark.parametrize("kind", ["bbox", "segm", "keypoints"])
def test_ties_crowds_and_limits_are_treated_as_pycocotools_does(kind):
    random, score, truths, found = np.random.default_rng(0), CocoScore(MOST), [], []
    for image in range(60):
        objects, results = (
            [thing(random, image) for _ in range(random.integers(most))] for most in (14, 30)
        )
        add_image(score, kind, objects, results)
        truths, found = truths + objects, found + results
    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": n, "height": HEIGHT, "width": WIDTH} for n in range(60)],
        "categories": [{"id": n} for n in range(4)],
        "annotations": [{**each, "id": n} for n, each in enumerate(copy.deepcopy(truths), 1)],
    }
    truth.createIndex()
    reference = COCOeval(truth, truth.loadRes(found), kind)
    reference.params.maxDets, reference.params.kpt_oks_sigmas = [MOST], SIGMAS
    reference.evaluate()
    reference.accumulate()
    precision, recall = (reference.eval[name][..., :3, 0, 0] for name in ("precision", "recall"))
    wanted = {"AP": precision, "AP50": precision[0], "AP75": precision[5], "AR": recall}
    assert 1 < score.figures()["AP"] < 99
    assert score.figures() == pytest.approx({k: 100 * v.mean() for k, v in wanted.items()}, 1e-12)
