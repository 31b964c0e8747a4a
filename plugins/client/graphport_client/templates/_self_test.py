"""Runs the program on the images in self-test/, and compares its results with the expected ones.

    python self_test.py [COMMAND...]

The default command is predict.py. The exit status is 1 if the results differ.
"""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

HERE = Path(__file__).resolve().parent
EXPECTED = json.loads((HERE / "self-test/expected.json").read_text("utf-8"))
LIMITS, FEW_PIXELS = EXPECTED["limits"], 10


def repeated(labels, lengths):
    return [label for label, length in zip(labels, lengths, strict=True) for _ in range(length)]


def mask_pixels(mask):
    """From COCO's compressed runs."""
    runs, value, shift = [], 0, 0
    for bits in (ord(letter) - 48 for letter in mask["counts"]):
        value, shift = value | (bits & 31) << shift, shift + 5
        if not bits & 32:
            value -= (1 << shift) if bits & 16 else 0
            runs.append(value + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return repeated([number % 2 for number in range(len(runs))], runs)


def same_mask(wanted, found):
    if wanted["size"] != found["size"]:
        return False
    sums = list(map(int.__add__, mask_pixels(wanted), mask_pixels(found)))
    both, one = sums.count(2), sums.count(1)
    return one <= FEW_PIXELS or both >= LIMITS["mask"] * (both + one)


def places(row):
    return row.get("box", []) + [value for point in row.get("keypoints", []) for value in point]


def same_score(wanted, found):
    gap = min(LIMITS["points"] + LIMITS["score"] * abs(wanted), LIMITS["most"])
    return abs(wanted - found) <= gap


def same_row(wanted, found):
    left, top, right, bottom = wanted.get("box", [0] * 4)
    reach = LIMITS["pixels"] + LIMITS["box"] * max(abs(right - left), abs(bottom - top))
    scores = ([row["score"], *row.get("keypoint_scores", [])] for row in (wanted, found))
    return (
        (wanted["label"], wanted["name"]) == (found["label"], found["name"])
        and all(map(same_score, *scores))
        and all(abs(a - b) <= reach for a, b in zip(places(wanted), places(found), strict=True))
        and ("mask" not in wanted or same_mask(wanted["mask"], found["mask"]))
    )


def compare(wanted, found):
    """How many results agree, how many were compared, and whether that is enough."""
    if "mask" in wanted:
        masks = (repeated(m["labels"], m["lengths"]) for m in (wanted["mask"], found["mask"]))
        pairs = Counter(zip(*masks, strict=True))
        areas = Counter(label for label, _ in pairs.elements() if label >= 0)
        agree = sum(pairs[n, n] + FEW_PIXELS >= LIMITS["mask"] * areas[n] for n in areas)
        return agree, len(areas), agree == len(areas)
    key = "detections" if "detections" in wanted else "classes"
    agree = sum(any(same_row(row, other) for other in found[key]) for row in wanted[key])
    enough = agree >= int(LIMITS["rows"] * len(wanted[key]) + 0.5)
    count = sum(row["score"] >= wanted["floor"] for row in found[key])
    return agree, len(wanted[key]), enough and count - 2 <= wanted["count"] / LIMITS["rows"]


def main(command):
    images = [str(HERE / "self-test" / each["image"]) for each in EXPECTED["images"]]
    results = json.loads(subprocess.check_output([*command, *images])) if images else []
    outcomes = [compare(*pair) for pair in zip(EXPECTED["images"], results, strict=True)]
    for image, (agree, count, passed) in zip(images, outcomes, strict=True):
        print(f"{'passed' if passed else 'FAILED'}  {Path(image).name}: {agree} of {count} agree")
    if not all(passed for _, _, passed in outcomes):
        return 1
    if not any(each["count"] for each in EXPECTED["images"]):
        print("not run: there are no results to compare. Write the client again, with --images.")
        return 3
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or [sys.executable, str(HERE / "predict.py")]))
