"""graphport beside its peers, for docs/reference/benchmarks.md. Run by `nox -s bench`.

It needs Linux, the reference data, and a machine that does nothing else. Name some parts to measure
only those; the others keep their figures from results.json.
"""

import argparse
import contextlib
import io
import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import graphport

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
import conversions
from report import Row, write_report
from support import DATA, SHARED, recipe, yolo_world

HERE = Path(__file__).resolve().parent
IMAGES, WEIGHTS = SHARED / "data/images", SHARED / "data/weights"
FACES = IMAGES / "widerface_val/images", IMAGES / "widerface_val/annotations.json"
PEOPLE = IMAGES / "coco_val2017/images", IMAGES / "coco_val2017/instances_val2017.json"
RTMDET = WEIGHTS / "rtmdet/rtmdet_nano_person"
YOLO11 = WEIGHTS / "ultralytics/yolo11n-from-int8.pt"
ROUNDS = 3
CORES = sorted(os.sched_getaffinity(0))[:2]


def halves(folder, scratch):
    """A list file of every other image, to tune with, and the images that it leaves out."""
    paths = sorted(folder.rglob("*.jpg"))
    listing = scratch / f"{folder.parent.name}.txt"
    listing.write_text("".join(f"{path}\n" for path in paths[::2]))
    return listing, paths[1::2]


def race(sides, images):
    """For each (python, kind, model): its median time, and its detections."""
    with contextlib.ExitStack() as stack:
        workers = [
            stack.enter_context(
                subprocess.Popen(
                    ["taskset", "-c", str(CORES[0]), python, HERE / "sides.py", *side, *images],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                )
            )
            for python, *side in sides
        ]

        def ask(worker, word):
            print(word, file=worker.stdin, flush=True)
            return json.loads(worker.stdout.readline())

        found = [ask(worker, "detect") for worker in workers]  # which also warms them up
        numbers = ROUNDS * [*range(len(images))]
        times = [[ask(worker, number) for worker in workers] for number in numbers]
    return np.median(times, axis=0).tolist(), found


def average_precision(found, images, annotations):
    """By pycocotools, for the first category: AP50 of all faces, or COCO's AP of people."""
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(annotations)
        ids = {Path(image["file_name"]).name: number for number, image in truth.imgs.items()}
        category = min(truth.cats)
        rows = [
            [ids[path.name], x1, y1, x2 - x1, y2 - y1, score, category]
            for path, boxes in zip(images, found, strict=True)
            for x1, y1, x2, y2, score in boxes
        ]
        scoring = COCOeval(truth, truth.loadRes(np.array(rows)), "bbox")
        scoring.params.imgIds, scoring.params.catIds = [ids[p.name] for p in images], [category]
        if annotations == FACES[1]:
            scoring.params.iouThrs, scoring.params.maxDets = np.array([0.5]), [10_000]
        scoring.evaluate()
        scoring.accumulate()
    return 100 * scoring.eval["precision"][:, :, 0, 0, -1].mean()


def detector(name, source, peer, data, goals, release, scratch):
    """With the folder of a ``release``, its INT8 and its tuning are measured too."""
    listing, unseen = halves(data[0], scratch)
    plain = graphport.convert(source, scratch / "plain")
    jobs = {"`tune`": ("tune", source, "--threads", 1)}
    if release:
        jobs["INT8"] = (source, "--precision", "int8")
        jobs["INT8 for OpenVINO"] = (*jobs["INT8"], "--backend", "openvino")
    runs, bundles = {}, {}
    for number, (job, words) in enumerate(jobs.items()):
        for side in (*[release] * bool(release), None):
            bundles[job, side] = scratch / f"{number}-{'release' if side else 'now'}"
            flags = ("--images", listing, "-o", bundles[job, side])
            runs[job, side] = conversions.convert(*words, *flags, release=side)
    tuning = graphport.Bundle(bundles["`tune`", None]).manifest.tuning
    for each in tuning.candidates:
        print(name, *each.model_dump(exclude={"measured"}).values(), flush=True)
    ours = {"plain": plain.path, **bundles}
    sides = {"peer": peer} | {key: (sys.executable, "graphport", at) for key, at in ours.items()}
    times, found = (dict(zip(sides, each, strict=True)) for each in race(sides.values(), unseen))
    scores = {key: average_precision(each, unseen, data[1]) for key, each in found.items()}
    won = next(each for each in tuning.candidates if each.outcome == "chosen")
    flags = [
        f"--{k.replace('_', '-')}{'' if v is True else f' {v}'}" for k, v in won.options.items()
    ]
    choice = f"{won.backend} {won.precision}" + (f" `{' '.join(flags)}`" if flags else "")
    for side, title, goal in (
        ("plain", "default FP32", goals[0]),
        (("`tune`", None), "tuned", goals[1]),
    ):
        yield Row(
            f"{name}, {title}",
            peer[1],
            (times["peer"], times[side]),
            goal,
            scores=(scores["peer"], scores[side]),
            tuned=choice * (title == "tuned"),
        )
    for job in jobs if release else ():
        pair = (job, release), (job, None)
        row = conversions.row(f"{job} of {name}", "0.1.0", *map(runs.get, pair), goal=2.5)
        row.delivered, row.scores = [times[k] for k in pair], [scores[k] for k in pair]
        yield row


def world(python, scratch):
    shapes = json.loads((DATA / "yolo_world/v2_s.shapes.json").read_text())
    gains = {"backbone": 1.5, "neck": 1.41, "bbox_head": 1.5}
    weights = yolo_world.from_shapes(shapes, gains, logit_scale=-10.0)
    for key in weights:  # nothing is found, as with ultralytics' initial weights
        if key.endswith(".logit_scale"):
            weights[key.replace("logit_scale", "bias")] = torch.tensor(-10.0)
    torch.save({"state_dict": weights}, scratch / "world.pth")
    np.save(scratch / "texts.npy", recipe.text_features(80, 512))
    options = {"text_embeddings": scratch / "texts.npy", "score_threshold": 0.25, "size": 640}
    bundle = graphport.convert(scratch / "world.pth", scratch / "world", **options)
    env = {**os.environ, "YOLO_CONFIG_DIR": str(scratch)}
    subprocess.run([python, HERE / "export_ultralytics.py"], cwd=scratch, env=env, check=True)
    sides = [
        (python, "ultralytics", scratch / "world.onnx"),
        (sys.executable, "graphport", bundle.path),
    ]
    times, found = race(sides, sorted(PEOPLE[0].glob("*.jpg"))[:12])
    assert not any(map(any, found)), "the sides must have the same work to do"
    yield Row("YOLO-World v2-S, 80 texts, FP32", "ultralytics", times, (1, 1))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for peer in ("insightface", "ultralytics", "mmdeploy"):
        parser.add_argument(f"--{peer}", metavar="PYTHON")
    parser.add_argument("--release", type=Path, help="a folder with graphport 0.1.0's packages")
    parser.add_argument("parts", nargs="*")
    given = parser.parse_args()
    os.environ |= {"GRAPHPORT_CACHE_MB": "0", "YOLO_AUTOINSTALL": "false", "YOLO_OFFLINE": "true"}
    small, large = (WEIGHTS / f"scrfd/{name}.onnx" for name in ("det_500m", "scrfd_2.5g_bnkps"))

    def faces(name, file, *more):
        return partial(detector, name, file, (given.insightface, "insightface", file), FACES, *more)

    exported = (given.insightface, "mmdeploy", f"{RTMDET}_end2end.onnx")
    people = ("RTMDet-nano", f"{RTMDET}.pth", exported, PEOPLE, (None, (2, 1.5)), given.release)
    photo = min(PEOPLE[0].glob("*.jpg"))
    parts = {
        "scrfd-500m": faces("SCRFD 500M", small, ((1, 1), (2.5, 2)), given.release),
        "scrfd-2.5g": faces("SCRFD 2.5G", large, ((1, 1), (4, 2.5)), None),
        "rtmdet": partial(detector, *people),
        "yolo-world": partial(world, given.ultralytics),
        "small": partial(conversions.small_model, given.mmdeploy, RTMDET, photo),
        "yolo11n": partial(conversions.yolo, given.ultralytics, YOLO11),
        "large": partial(conversions.large_models, given.mmdeploy),
    }
    for name in given.parts or parts:
        with tempfile.TemporaryDirectory() as folder:
            rows = list(parts[name](Path(folder)))
        print(*rows, sep="\n", flush=True)
        write_report(parts, name, rows)


if __name__ == "__main__":
    main()
