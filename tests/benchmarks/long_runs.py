"""Time and peak memory of `run`, `eval` and `dataset` on 200 images and on 2,000.

Fails if ten times the images take over 12 times the time, or over 20% more memory.
It runs on Linux and macOS.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

COUNTS, MOST_TIME, MOST_MEMORY = (200, 2000), 12, 1.2
MAKE_BUNDLE = """
import sys, graphport
from support import scrfd
graphport.convert(scrfd.save(sys.argv[1] + ".pth"), sys.argv[1], size=224, max_detections=50)
"""
WAYS = {
    "run": "run BUNDLE images --threads 1",
    "run --json --draw": "run BUNDLE images --threads 1 --json --draw drawn",
    "eval": "eval BUNDLE --images images --annotations coco.json --threads 1",
    **{
        f"dataset {name}": f"dataset BUNDLE --images images --format {name} -o {name}"
        for name in ("tensorrt-h5", "vacc-h5", "vacc-npz")
    },
    "dataset, read back": "dataset BUNDLE --calibration tensorrt-h5 --format vacc-npz -o again",
    "vacc backend": "BUNDLE --backend vacc --precision int8 --prepare-only --images images "
    "--count COUNT -o prepared",
}


def cost(words, folder):
    """CPU seconds, and the megabytes of the largest process."""
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen([sys.executable, "-m", "graphport", *words], cwd=folder, **quiet)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: convert {' '.join(words)}")
    unit = 1 if sys.platform == "darwin" else 1024
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * unit / 1e6


def write_data(folder, count):
    from support import PHOTOS

    (folder / "images").mkdir()
    photos = [cv2.resize(cv2.imread(str(photo)), (640, 480)) for photo in PHOTOS]
    coco = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "face"}]}
    for number in range(count):
        shifted = np.roll(photos[number % len(photos)], number // len(photos), axis=1)
        cv2.imwrite(str(folder / f"images/{number}.jpg"), shifted)
        coco["images"].append({"id": number, "file_name": f"{number}.jpg"})
        box = {"bbox": [10, 10, 90, 90], "area": 8100, "category_id": 1}
        coco["annotations"].append({"id": number + 1, "image_id": number, **box})
    (folder / "coco.json").write_text(json.dumps(coco))


def measure(bundle, count):
    with tempfile.TemporaryDirectory() as scratch:
        write_data(Path(scratch), count)
        values = {"BUNDLE": bundle, "COUNT": str(count)}
        return {
            name: cost([values.get(word, word) for word in line.split()], scratch)
            for name, line in WAYS.items()
        }


def main():
    os.environ["GRAPHPORT_CACHE_MB"] = "0"
    with tempfile.TemporaryDirectory() as scratch:
        bundle = str(Path(scratch, "bundle"))
        subprocess.run([sys.executable, "-c", MAKE_BUNDLE, bundle], cwd=sys.path[0], check=True)
        few, many = (measure(bundle, count) for count in COUNTS)
    failed = False
    for name in WAYS:
        (short, small), (long, large) = few[name], many[name]
        grows = long > MOST_TIME * short or large > MOST_MEMORY * small
        failed |= grows
        figures = f"{short:.1f} s | {long:.1f} s | {small:.0f} MB | {large:.0f} MB"
        print(f"| {name} | {figures} |{' GROWS' * grows}")
    return failed


if __name__ == "__main__":
    sys.exit(main())
