"""Writes the tables of docs/reference/backends.md. Run by `nox -s devices`.

It takes hours, so each cell's result is kept in --work, and a second run goes on from there.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from openmmlab.tiny import ALL_MODELS
from support import ROOT, SHARED, reduced
from support.coco import ANNOTATIONS, IMAGES
from support.running import PROGRAM

PAGE = ROOT / "docs/reference/backends.md"
OFFERED = {
    "onnxruntime": "fp32",
    "ncnn": "fp32 fp16 int8",
    "mnn": "fp32 fp16 int8",
    "litert": "fp32 fp16 int8",
    "executorch": "fp32 int8",
    "coreml": "fp32 fp16",
    "rknn": "fp16 int8",
    "qnn": "fp16 int8",
}
ROWS = [(backend, each) for backend, precisions in OFFERED.items() for each in precisions.split()]
WEIGHTS, FACES = SHARED / "data/weights", SHARED / "data/images/widerface_val"
IMAGENET = SHARED / "data/images/imagenet_val"
#: The source, the images to calibrate with, the labelled ones, and the metric.
TRAINED = {
    "ResNet-18, top-1": ("timm/resnet18.a1_in1k", IMAGES, IMAGENET, "labels.tsv", "top1"),
    "RTMDet-nano, AP": (
        WEIGHTS / "rtmdet/rtmdet_nano_person.pth",
        IMAGES,
        IMAGES,
        ANNOTATIONS,
        "AP",
    ),
    "SCRFD 500M, AP50": (
        WEIGHTS / "scrfd/det_500m.onnx",
        FACES / "images",
        FACES / "images",
        "../annotations.json",
        "AP50",
    ),
    "YOLO11n, AP": (
        WEIGHTS / "ultralytics/yolo11n-from-int8.pt",
        IMAGES,
        IMAGES,
        ANNOTATIONS,
        "AP",
    ),
}
TASKS = {
    "Classification": "resnet",
    "Detection": "rtmdet",
    "Instance masks": "rtmdet-ins",
    "Rotated boxes": "rotated-retinanet",
    "Segmentation": "fcn",
    "Panoptic": "mask2former",
    "Pose": "heatmap",
    "Text detection": "dbnet",
    "Text recognition": "crnn",
    "Super-resolution": "edsr",
}


def run(*words):
    """What --json prints, or the error's first line."""
    done = subprocess.run([PROGRAM, *map(str, words), "--json"], capture_output=True, text=True)
    if done.returncode:
        raise ChildProcessError(re.search(r"^error: (.*)", done.stderr, re.M)[1])
    return json.loads(done.stdout)


def trained(column, backend, precision, work):
    source, samples, images, labels, metric = TRAINED[column]
    flags = ["--backend", backend, "--precision", precision]
    flags += ["--images", samples] if precision == "int8" or backend == "qnn" else []
    made = run(source, "-o", work / "out", *flags)
    if backend == "coreml":
        return "not run"
    score = run("eval", work / "out", "--images", images, "--annotations", images / labels)[metric]
    return f"{score:.2f}" + (f" ({made['budget']['share']:.0f}%)" if precision == "int8" else "")


def task(column, backend, precision, work):
    model, source = ALL_MODELS[TASKS[column]], work / TASKS[column]
    if not source.exists():
        size = ["--size", model.options["size"]] if "size" in model.options else []
        run(model.save(work), "-o", source, *size)
    flags = ["--backend", backend, "--precision", precision]
    if precision != "fp32":  # the accuracy of random weights means nothing
        flags += ["--images", reduced.crops(work / "crops", 60), "--max-drop", 100]
    run(source, "-o", work / "out", *flags)
    return {"coreml": "not run", "rknn": "simulated"}.get(backend, "verified")


def result(measure, column, backend, precision, work):
    kept = work / f"{column} {backend} {precision}.json"
    if not kept.exists():
        shutil.rmtree(work / "out", ignore_errors=True)
        try:
            found = {"cell": measure(column, backend, precision, work)}
        except ChildProcessError as error:
            found = {"cause": str(error)}
        kept.write_text(json.dumps(found))
        print(kept.stem, found, flush=True)
    return json.loads(kept.read_text())


def table(measure, columns, rows, work):
    lines, causes = [["Backend", *columns], ["---"] * (len(columns) + 1)], {}
    for backend, precision in rows:
        lines.append([f"`{backend}` {precision.upper()}"])
        for column in columns:
            found = result(measure, column, backend, precision, work)
            if "cause" in found:
                cause = re.sub(r"^.*?\): | \(node '.*?'\)| \(from .*", "", found["cause"])
                found["cell"] = f"fails [{causes.setdefault(cause, len(causes) + 1)}]"
            lines[-1].append(found["cell"])
    text = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    return text + "\n" + "".join(f"{number}. {cause}\n" for cause, number in causes.items())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=["tasks", "trained"])
    parser.add_argument("--work", type=Path, default=ROOT / ".nox/devices")
    given = parser.parse_args()
    kinds = {"tasks": (task, TASKS, ROWS[1:]), "trained": (trained, TRAINED, ROWS)}
    for name in given.tables:
        (work := given.work / name).mkdir(parents=True, exist_ok=True)
        text = table(*kinds[name], work).replace("\\", "\\\\")
        between = rf"(?s)(?<=<!-- {name} -->\n).*?(?=<!-- end -->)"
        PAGE.write_text(re.sub(between, text, PAGE.read_text("utf-8"), count=1), "utf-8")


if __name__ == "__main__":
    main()
