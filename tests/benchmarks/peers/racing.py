"""Timing detectors in turns, and scoring what they find."""

import contextlib
import io
import json
import os
import subprocess
from pathlib import Path

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from support import SHARED

HERE = Path(__file__).resolve().parent
IMAGES, WEIGHTS = SHARED / "data/images", SHARED / "data/weights"
FACES = IMAGES / "widerface_val/images", IMAGES / "widerface_val/annotations.json"
PEOPLE = IMAGES / "coco_val2017/images", IMAGES / "coco_val2017/instances_val2017.json"
ROUNDS = 3
CORES = sorted(os.sched_getaffinity(0))[:2]


def halves(folder, scratch):
    """A list file of every other image, to tune with, and the images that it leaves out."""
    paths = sorted(folder.rglob("*.jpg"))
    listing = scratch / f"{folder.parent.name}.txt"
    listing.write_text("".join(f"{path}\n" for path in paths[::2]))
    return listing, paths[1::2]


def race(sides, images, threads=()):
    """For each (python, kind, model): its median time, and its detections.

    ``threads`` has the number of cores for the first sides. The others get one.
    """
    cores = [",".join(map(str, CORES[:count])) for count in (*threads, *[1] * len(sides))]
    with contextlib.ExitStack() as stack:
        workers = [
            stack.enter_context(
                subprocess.Popen(
                    ["taskset", "-c", own, python, HERE / "sides.py", *side, *images],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                )
            )
            for own, (python, *side) in zip(cores, sides, strict=False)
        ]

        def ask(worker, word):
            print(word, file=worker.stdin, flush=True)
            return json.loads(worker.stdout.readline())

        found = [ask(worker, "detect") for worker in workers]  # which also warms them up
        numbers = ROUNDS * [*range(len(images))]
        times = [[ask(worker, number) for worker in workers] for number in numbers]
    return np.median(times, axis=0).tolist(), found


def average_precision(found, images, annotations, classes=1):
    """By pycocotools, for the first categories: AP50 of all faces, or else COCO's AP."""
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(annotations)
        ids = {Path(image["file_name"]).name: number for number, image in truth.imgs.items()}
        categories = sorted(truth.cats)[:classes]
        rows = [
            [ids[path.name], x1, y1, x2 - x1, y2 - y1, score, categories[int(sum(label))]]
            for path, boxes in zip(images, found, strict=True)
            for x1, y1, x2, y2, score, *label in boxes
        ]
        scoring = COCOeval(truth, truth.loadRes(np.array(rows)), "bbox")
        scoring.params.imgIds, scoring.params.catIds = [ids[p.name] for p in images], categories
        if annotations == FACES[1]:
            scoring.params.iouThrs, scoring.params.maxDets = np.array([0.5]), [10_000]
        scoring.evaluate()
        scoring.accumulate()
    precision = scoring.eval["precision"][..., 0, -1]
    return 100 * precision[precision >= 0].mean()


def choice_of(tuning):
    won = next(each for each in tuning.candidates if each.outcome == "chosen")
    flags = [
        f"--{k.replace('_', '-')}{'' if v is True else f' {v}'}" for k, v in won.options.items()
    ]
    return f"{won.backend} {won.precision}" + (f" `{' '.join(flags)}`" if flags else "")
