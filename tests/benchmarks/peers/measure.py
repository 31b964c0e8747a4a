"""graphport beside its peers, for docs/performance.md. `nox -s bench` installs them and runs this.

measure.py INSIGHTFACE_PYTHON ULTRALYTICS_PYTHON MMDEPLOY_PYTHON. It needs Linux and the reference
data, and a machine that does nothing else.
"""

import contextlib
import io
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import graphport
from report import Row, write_report

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from support import DATA, SHARED, recipe, yolo_world

HERE = Path(__file__).resolve().parent
IMAGES, WEIGHTS = SHARED / "data/images", SHARED / "data/weights"
FACES = IMAGES / "widerface_val/images", IMAGES / "widerface_val/annotations.json"
PEOPLE = IMAGES / "coco_val2017/images", IMAGES / "coco_val2017/instances_val2017.json"
RTMDET = WEIGHTS / "rtmdet/rtmdet_nano_person"
CONVERT = Path(sys.executable).with_name("convert")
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


def detector(name, source, peer, data, goals, scratch):
    listing, unseen = halves(data[0], scratch)
    plain = graphport.convert(source, scratch / "plain")
    tuned = graphport.tune(source, scratch / "tuned", images=listing, threads=1)
    tuning = tuned.manifest.tuning
    for each in tuning.candidates:
        print(name, *each.model_dump(exclude={"measured"}).values(), flush=True)
    ours = [(sys.executable, "graphport", bundle.path) for bundle in (plain, tuned)]
    times, found = race([peer, *ours], unseen)
    scores = [average_precision(each, unseen, data[1]) for each in found]
    won = next(each for each in tuning.candidates if each.outcome == "chosen")
    flags = [
        f"--{k.replace('_', '-')}{'' if v is True else f' {v}'}" for k, v in won.options.items()
    ]
    choice = f"{won.backend} {won.precision}" + (f" `{' '.join(flags)}`" if flags else "")
    for side, title in ((1, "default FP32"), (2, "tuned")):
        yield Row(
            f"{name}, {title}",
            peer[1],
            (times[0], times[side]),
            goals[side - 1],
            scores=(scores[0], scores[side]),
            tuned=f"{choice}, in {tuning.seconds} s" if side == 2 else "",
        )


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


def commands(mmdeploy, scratch):
    cache = scratch / "cache"
    env = {**os.environ, "GRAPHPORT_CACHE": str(cache), "GRAPHPORT_CACHE_MB": "2000"}

    def milliseconds(*command):
        start = time.perf_counter()
        pinned = ["taskset", "-c", ",".join(map(str, CORES)), *command]
        subprocess.run(pinned, env=env, check=True, stdout=subprocess.DEVNULL, cwd=scratch)
        return 1000 * (time.perf_counter() - start)

    def one_round():
        shutil.rmtree(cache, ignore_errors=True)
        source = f"{RTMDET}.config.json", f"{RTMDET}.pth", next(PEOPLE[0].glob("*.jpg"))
        return [
            milliseconds(mmdeploy, HERE / "export_mmdeploy.py", *source, "theirs"),
            *(milliseconds(CONVERT, source[1], "-o", "ours") for _ in range(2)),
            milliseconds(sys.executable, "-c", "import torch"),
            milliseconds(CONVERT, "--help"),
        ]

    one_round()  # for the disk's cache, and Python's bytecode
    theirs, first, again, torch_import, usage = np.median([one_round() for _ in range(5)], 0)
    yield Row("Converting RTMDet-nano, verified", "`torch2onnx`", (theirs, first), (1, 1))
    yield Row("The same again", "the first time", (first, again), (5, 5))
    yield Row("`convert --help`", "`import torch`", (torch_import, usage), (4, 4))


def main(insightface, ultralytics, mmdeploy):
    os.environ |= {"GRAPHPORT_CACHE_MB": "0", "YOLO_AUTOINSTALL": "false", "YOLO_OFFLINE": "true"}
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        small, large = (WEIGHTS / f"scrfd/{name}.onnx" for name in ("det_500m", "scrfd_2.5g_bnkps"))
        exported = (insightface, "mmdeploy", f"{RTMDET}_end2end.onnx")
        parts = [
            commands(mmdeploy, scratch),
            world(ultralytics, scratch),
            detector("RTMDet-nano", f"{RTMDET}.pth", exported, PEOPLE, (None, (2, 1.5)), scratch),
            detector(
                "SCRFD 2.5G",
                large,
                (insightface, "insightface", large),
                FACES,
                ((1, 1), (4, 2.5)),
                scratch,
            ),
            detector(
                "SCRFD 500M",
                small,
                (insightface, "insightface", small),
                FACES,
                ((1, 1), (2.5, 2)),
                scratch,
            ),
        ]
        for part in parts:
            measured = list(part)
            print(*measured, sep="\n", flush=True)
            rows[:0] = measured
    write_report(rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
