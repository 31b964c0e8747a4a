"""Peak memory of writing and reading calibration samples, for 200 images and for 2,000.

Fails if the second is more than 20% above the first. It runs on Linux and macOS.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

COUNTS, LIMIT, SIZE = (200, 2000), 1.2, 224
MAKE_BUNDLE = f"""
import sys, graphport
from support import scrfd
graphport.convert(scrfd.save(sys.argv[1] + ".pth"), sys.argv[1], size={SIZE})
"""
# The bundle needs no torch, whose own half gigabyte would hide any growth.
START = "import sys; sys.modules['torch'] = None; import graphport; "
WRITE = START + "graphport.write_dataset({!r}, {!r}, **{!r})"
PREPARE = START + "graphport.convert({!r}, {!r}, **{!r})"


def peak_megabytes(code):
    process = subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {code}")
    return usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def write_images(folder, count):
    from support import PHOTOS

    folder.mkdir()
    photos = [cv2.resize(cv2.imread(str(photo)), (640, 480)) for photo in PHOTOS]
    for number in range(count):
        shifted = np.roll(photos[number % len(photos)], number // len(photos), axis=1)
        cv2.imwrite(str(folder / f"{number}.jpg"), shifted)


def measure(bundle, count):
    """Each way's peak, in a process of its own."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_images(folder / "images", count)
        images = {"images": str(folder / "images")}
        stored = {"calibration": str(folder / "tensorrt-h5")}
        vacc = {"backend": "vacc", "precision": "int8", "prepare_only": True, "count": count}
        ways = {
            **{n: (WRITE, images | {"format": n}) for n in ("tensorrt-h5", "vacc-h5", "vacc-npz")},
            "read back": (WRITE, stored | {"format": "vacc-npz"}),
            "vacc backend": (PREPARE, images | vacc),
        }
        return {
            name: peak_megabytes(code.format(bundle, str(folder / name), options))
            for name, (code, options) in ways.items()
        }


def main():
    with tempfile.TemporaryDirectory() as scratch:
        bundle = str(Path(scratch, "bundle"))
        subprocess.run([sys.executable, "-c", MAKE_BUNDLE, bundle], cwd=sys.path[0], check=True)
        few, many = (measure(bundle, count) for count in COUNTS)
    print(f"{'peak MB':<14}{COUNTS[0]:>8}{COUNTS[1]:>8}")
    for name in few:
        print(f"{name:<14}{few[name]:8.1f}{many[name]:8.1f}{many[name] / few[name] - 1:+8.1%}")
    return any(many[name] > LIMIT * few[name] for name in few)


if __name__ == "__main__":
    sys.exit(main())
