"""Peak memory of `eval` of YOLOv5n, summed over its processes, on a set as large as COCO's val2017.

The set is made of links to the few COCO images at hand, with copies of their annotations. Fails
over 500 MB. It runs on Linux.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from support import SHARED

COCO = SHARED / "data/images/coco_val2017"
WEIGHTS = SHARED / "data/weights/yolov5/yolov5n_mmyolo.pth"
MOST_MEGABYTES = 500


def write_data(folder, count):
    data, objects = json.loads((COCO / "instances_val2017.json").read_text()), defaultdict(list)
    for each in data["annotations"]:
        objects[each["image_id"]].append(each)
    (folder / "images").mkdir()
    images, annotations = [], []
    for number in range(count):
        image = data["images"][number % len(data["images"])]
        (folder / f"images/{number}.jpg").symlink_to(COCO / "images" / image["file_name"])
        images.append(image | {"id": number, "file_name": f"{number}.jpg"})
        for each in objects[image["id"]]:
            annotations.append(each | {"id": len(annotations) + 1, "image_id": number})
    text = json.dumps(data | {"images": images, "annotations": annotations})
    (folder / "coco.json").write_text(text)
    return f"{len(annotations):,} objects in {len(text) / 1e6:.0f} MB"


def peaks(pid):
    """The peak resident bytes of a process and of each one below it."""
    found = {}
    with suppress(OSError, IndexError):  # it may have ended
        status = Path(f"/proc/{pid}/status").read_text()
        found[pid] = 1024 * int(status.split("VmHWM:")[1].split()[0])
        for listing in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in listing.read_text().split():
                found |= peaks(int(child))
    return found


def measure(command, folder):
    """What it prints, its CPU seconds, and the sum of its processes' peaks in megabytes."""
    process, seen = subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE), {}
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        seen |= peaks(process.pid)
        time.sleep(0.05)
    _, status, usage = ended
    if status:
        sys.exit(f"failed: {command}")
    *small, largest = sorted(seen.values())
    total = sum(small) + max(largest, 1024 * usage.ru_maxrss)
    return json.load(process.stdout), usage.ru_utime + usage.ru_stime, total / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", nargs="*", type=int, default=[200, 1000, 5000])
    parser.add_argument("--program", default=Path(sys.executable).with_name("convert"))
    parser.add_argument("--bundle", type=Path, help="In place of converting YOLOv5n.")
    parser.add_argument("--threads", help="For `eval`, on a machine that is busy.")
    given, failed = parser.parse_args(), False
    with tempfile.TemporaryDirectory() as scratch:
        bundle = (given.bundle or Path(scratch, "bundle")).resolve()
        if not given.bundle:
            subprocess.run([given.program, WEIGHTS, "-o", bundle], check=True, stdout=sys.stderr)
        for count in given.counts:
            folder = Path(tempfile.mkdtemp(dir=scratch))
            labels = write_data(folder, count)
            flags = ["--images", "images", "--annotations", "coco.json", "--json"]
            flags += ["--threads", given.threads] if given.threads else []
            figures, seconds, megabytes = measure([given.program, "eval", bundle, *flags], folder)
            failed |= megabytes > MOST_MEGABYTES
            cost = f"{seconds:.0f} s | {megabytes:.0f} MB"
            print(f"| {count:,} | {labels} | {cost} | AP {figures['AP']:.10f} |", flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(main())
