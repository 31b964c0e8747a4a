"""The tables of docs/reference/benchmarks.md: trained models in FP16 and INT8, good and bad.

python accuracy_budget.py [MODEL]... It needs the reference data, and fails if a promise is broken.
"""

import sys
import tempfile
import time
from pathlib import Path

import cv2

import graphport

sys.path.insert(0, str(Path(__file__).parents[1]))
from support import SHARED

IMAGES, WEIGHTS = SHARED / "data/images", SHARED / "data/weights"
FACES = IMAGES / "widerface_val/images", IMAGES / "widerface_val/annotations.json"
COCO = IMAGES / "coco_val2017/images", IMAGES / "coco_val2017/instances_val2017.json"
LOW = {"score_threshold": 0.02, "iou_threshold": 0.45}
MODELS = {
    "scrfd-500m": (WEIGHTS / "scrfd/scrfd_500m_bnkps.pth", FACES, LOW),
    "scrfd-2.5g": (WEIGHTS / "scrfd/scrfd_2.5g_bnkps.pth", FACES, LOW),
    "rtmdet-nano": (WEIGHTS / "rtmdet/rtmdet_nano_person.pth", COCO, {}),
    "yolov5n": (WEIGHTS / "yolov5/yolov5n_mmyolo.pth", COCO, {}),
    "resnet18": ("timm/resnet18.a1_in1k", (COCO[0], None), {}),
}


def washed_out(images, folder):
    """Eight of the images at an eighth of their contrast: ranges from them are far too narrow."""
    folder.mkdir()
    for path in sorted(p for p in images.rglob("*") if p.suffix.lower() in (".jpg", ".jpeg"))[:8]:
        cv2.imwrite(str(folder / f"{path.stem}.png"), cv2.imread(str(path)) // 8 + 112)
    return folder


def measure(name, folder):
    source, (images, annotations), options = MODELS[name]
    base = graphport.convert(source, folder / "fp32", **options)

    def convert(title, **options):
        start = time.process_time()
        manifest = graphport.convert(base, folder / "out", images=images, **options).manifest
        budget = manifest.budget
        keypoints = "".join(
            f"; {c.name}: {c.detail}" for c in manifest.checks if "keypoints" in c.name
        )
        each = max(budget.measurements, key=lambda each: each.drop)
        print(
            f"{name}, {title}: {each.metric} {each.before:.2f} to {each.after:.2f}, "
            f"drop {each.drop:.2f} {each.interval} on {each.inputs}, estimate {each.estimate}; "
            f"{budget.share:.1f}%, {budget.method}, {len(budget.float_layers)} float layers, "
            f"{len(budget.attempts)} looks, {time.process_time() - start:.0f} CPU seconds",
            keypoints,
            flush=True,
        )

    if annotations:
        convert("int8", precision="int8", annotations=annotations)
        convert("fp16", precision="fp16", annotations=annotations, max_drop=0.2)
    faint = washed_out(images, folder / "faint")
    graphport.write_dataset(base, folder / "faint.h5", images=faint, format="tensorrt-h5")
    bad = {"precision": "int8", "calibration": folder / "faint.h5", "calibration_method": "mse"}
    try:
        convert("bad int8", annotations=annotations, max_drop=100, **bad)
    except graphport.VerificationError as error:  # too far off for any budget
        print(f"{name}, bad int8: {error.cause}", flush=True)
    convert("int8, no labels", precision="int8")
    try:
        convert("bad int8, no labels", min_share=100, **bad)
    except graphport.VerificationError as error:
        print(f"{name}, bad int8, no labels: {error.cause}", flush=True)
    else:
        sys.exit("The bad model has passed.")
    convert("fp16, no labels", precision="fp16", max_drop=0.2)


if __name__ == "__main__":
    for name in sys.argv[1:] or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            measure(name, Path(folder))
