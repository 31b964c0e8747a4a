"""The COCO images of the reference data, scored by pycocotools."""

import contextlib
import io

from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from support import SHARED

IMAGES = SHARED / "data/images/coco_val2017/images"
ANNOTATIONS = SHARED / "data/images/coco_val2017/instances_val2017.json"


def average_precision(found, names):
    """``found`` has boxes, scores and labels by file name."""
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(ANNOTATIONS)
        images = {each["file_name"]: key for key, each in truth.imgs.items()}
        categories = {each["name"]: key for key, each in truth.cats.items()}
        rows = [
            {"image_id": images[file], "category_id": categories[names[label]], "score": score}
            | {"bbox": [x1, y1, x2 - x1, y2 - y1]}
            for file, columns in found.items()
            for (x1, y1, x2, y2), score, label in zip(*(c.tolist() for c in columns), strict=True)
            if names[label] in categories
        ]
        scorer = COCOeval(truth, truth.loadRes(rows), "bbox")
        scorer.evaluate()
        scorer.accumulate()
        scorer.summarize()
    return 100 * scorer.stats[0]
