"""graphport beside its peers, for docs/reference/benchmarks.md. Run by `nox -s bench`.

It needs Linux, the reference data, and a machine that does nothing else. Name some parts to measure
only those; the others keep their figures from results.json.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch

import graphport

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
import conversions
import native_rows
from racing import FACES, HERE, PEOPLE, WEIGHTS, average_precision, choice_of, halves, race
from report import Row, write_report
from support import DATA, recipe, yolo_world

RTMDET = WEIGHTS / "rtmdet/rtmdet_nano_person"
YOLO11 = WEIGHTS / "ultralytics/yolo11n-from-int8.pt"


def detector(name, source, peer, data, goals, release, scratch):
    """With the folder of a ``release``, its INT8 and its tuning are measured too."""
    listing, unseen = halves(data[0], scratch)
    plain = graphport.convert(source, scratch / "plain")
    stock = ("--backend", "onnxruntime", "--backend", "openvino")
    jobs = {"`tune`": ("tune", source, "--threads", 1, *stock)}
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
    for side, title, goal in (
        ("plain", "default FP32", goals[0]),
        (("`tune`", None), "stock runtimes", goals[1]),
    ):
        yield Row(
            f"{name}, {title}",
            peer[1],
            (times["peer"], times[side]),
            goal,
            scores=(scores["peer"], scores[side]),
            tuned=choice_of(tuning) * (title != "default FP32"),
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
    words = HERE / "export_ultralytics.py", "yolov8s-worldv2.yaml", '{"format": "onnx"}'
    subprocess.run([python, *words], cwd=scratch, env=env, check=True)
    sides = [
        (python, "ultralytics", scratch / "yolov8s-worldv2.onnx"),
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

    def faces(measure, name, file, *more):
        return partial(measure, name, file, (given.insightface, "insightface", file), FACES, *more)

    exported = (given.insightface, "mmdeploy", f"{RTMDET}_end2end.onnx")
    people = ("RTMDet-nano", f"{RTMDET}.pth", exported, PEOPLE)
    photo = min(PEOPLE[0].glob("*.jpg"))
    parts = {
        "native-scrfd-500m": faces(native_rows.detector, "SCRFD 500M", small, (5.5, 3)),
        "native-scrfd-2.5g": faces(native_rows.detector, "SCRFD 2.5G", large, (7, 3.2)),
        "native-rtmdet": partial(native_rows.detector, *people, (4, 2.2)),
        "native-yolov8n": partial(native_rows.yolo, "YOLOv8n", given.ultralytics),
        "native-yolo11n": partial(native_rows.yolo, "YOLO11n", given.ultralytics),
        "scrfd-500m": faces(detector, "SCRFD 500M", small, ((1, 1), (2.5, 2)), given.release),
        "scrfd-2.5g": faces(detector, "SCRFD 2.5G", large, ((1, 1), (4, 2.5)), None),
        "rtmdet": partial(detector, *people, (None, (2, 1.5)), given.release),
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
