"""Stock configs from outside the support table, picked at random. Run by `nox -s random_configs`.

Each must pass as a row of the zoo does, or be refused with a cause and a next step.
"""

import argparse
import random
import sys
from collections import Counter
from functools import partial
from importlib.util import find_spec
from pathlib import Path

if __name__ in ("__main__", "__mp_main__"):
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from openmmlab.zoo import ROWS, run_rows, small_outcome

#: The last of a codebase's words that is in a config's path gives its task.
TASKS = {
    "mmdet": {"": "detection", "panoptic": "panoptic-segmentation"},
    "mmyolo": {"": "detection"},
    "mmpretrain": {"": "classification"},
    "mmseg": {"": "semantic-segmentation"},
    "mmpose": {"": "pose"},
    "mmocr": {"": "text-detection", "textrecog": "text-recognition"},
    "mmagic": {"": "super-resolution"},
    "mmrotate": {"": "rotated-detection"},
}
REFUSALS = ("RequestError", "UnavailableError")


def stock_rows():
    for codebase, tasks in TASKS.items():
        folder = Path(find_spec(codebase).origin).parent / ".mim" / "configs"
        for path in sorted(folder.rglob("*.py")):
            config = path.relative_to(folder).as_posix()
            is_part = "_base_" in config or config.startswith(("common/", "deploy/"))
            if not is_part and (key := f"{codebase}/{config}") not in ROWS:
                task = [task for word, task in tasks.items() if word in config][-1]
                row = {"codebase": codebase, "task": task, "model": path.stem, "config": config}
                yield key, row | {"may be refused": True}


def verdict(outcome):
    return (
        "verified" if outcome == "yes" else "refused" if outcome.startswith(REFUSALS) else "FAILED"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1, help="configs to convert at a time")
    parser.add_argument(
        "-k", action="append", help="only those of the picked with this in the name"
    )
    options = parser.parse_args()
    picked = random.Random(options.seed).sample(list(stock_rows()), options.count)
    rows = {key: row for key, row in picked if any(part in key for part in options.k or [""])}
    outcomes = run_rows(rows, options.jobs, partial(small_outcome, ("onnxruntime",)))
    counts = Counter(verdict(each["onnxruntime"]) for each in outcomes.values())
    print(", ".join(f"{count} {name}" for name, count in counts.items()))
    return int("FAILED" in counts)


if __name__ == "__main__":
    sys.exit(main())
