"""Converts and verifies the models of zoo.tsv, with seeded weights. Run by `nox -s zoo`."""

import argparse
import csv
import json
import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from importlib.metadata import version
from pathlib import Path
from queue import Empty, SimpleQueue

HERE = Path(__file__).resolve().parent
if __name__ in ("__main__", "__mp_main__"):
    sys.path[0] = str(HERE.parent)

import numpy as np  # noqa: E402
from filelock import FileLock  # noqa: E402
from PIL import Image  # noqa: E402

import graphport  # noqa: E402
from graphport.plugin import brief  # noqa: E402
from support import PHOTOS, ROOT  # noqa: E402

with (HERE / "zoo.tsv").open(encoding="utf-8") as table:
    ROWS = {f"{r['codebase']}/{r['config']}": r for r in csv.DictReader(table, delimiter="\t")}

#: On a small input PointRend refines every point, which hides how it chooses among them.
OWN_SIZES = {"PointRend": ("320x640",)}
REMARKS = {"PointRend": "[Rounding changes which points it refines](segmentation.md#mmseg-models)."}
TITLES = {
    "mmdet": "Detectors of mmdet",
    "mmyolo": "Detectors of mmyolo",
    "mmpretrain": "Classifiers of mmpretrain",
    "mmseg": "Segmenters of mmseg",
}
INTRODUCTION = """\
# Supported OpenMMLab models

`nox -s zoo` writes this page. Of the {count} models that were run, {passed} pass, with
{versions}.

Each stock config below is given **seeded weights, not trained ones**, and is converted with a free
batch. It passes if the bundle is verified, and its results for two photos are not empty and differ.
That shows that the architecture converts; it says nothing about accuracy.

The size is the `--size` of that conversion. Small ranges keep the run short, and are not limits.
A single size means that the model refused a free one.
"""


def check(row, folder):
    """Raises unless the row passes. Returns the sizes that its bundle takes."""
    # Only the workers pay for importing torch.
    from support import seeding
    from support.openmmlab import seeded_checkpoint

    seeder = seeding.of_task(row["task"])
    file = folder / "model.pth"
    checkpoint = seeded_checkpoint(file, row["codebase"], row["config"], task=row["task"])
    for size in OWN_SIZES.get(row["model"]) or seeder.SIZES:
        try:
            bundle = graphport.convert(checkpoint, folder / "out", batch="dynamic", size=size)
            break
        except graphport.RequestError as error:
            if size is None or not error.cause.startswith("This model takes"):
                raise
    assert bundle.verified, [each for each in bundle.manifest.checks if each.status != "passed"]
    # Of one size, or their masks could not be equal.
    sides = getattr(seeder, "PHOTO_SIZE", (256, 192))
    photos = [np.asarray(Image.open(photo).resize(sides))[..., ::-1] for photo in PHOTOS[:2]]
    with graphport.load(bundle) as predict:
        first, second = map(seeder.gist, predict(photos))
    assert first.size, "the first photo gives no result"
    assert second.size, "the second photo gives no result"
    assert not np.array_equal(first, second), "both photos give the same result"
    return size or "x".join(map(str, bundle.manifest.description["preprocess"]["size"]))


def _outcome(row, folder):
    try:
        return {"size": check(row, Path(folder))}
    except Exception as error:
        return {"cause": brief(error, 600).replace(folder, "")}


def _work(waiting, results):
    """Rows share a process, as the imports are slow, until one of them ends it."""
    while not waiting.empty():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            alive = True
            while alive:
                try:
                    key = waiting.get_nowait()
                except Empty:
                    return
                started = time.monotonic()
                with tempfile.TemporaryDirectory(prefix="zoo-") as folder:
                    try:
                        outcome = process.submit(_outcome, ROWS[key], folder).result()
                    except BrokenProcessPool:
                        outcome, alive = {"cause": "The process crashed."}, False
                _merged(results, {key: outcome})
                verdict = "ok" if "size" in outcome else "FAILED"
                seconds = time.monotonic() - started
                print(verdict, key, f"({seconds:.0f} s)", *outcome.values(), flush=True)


def _merged(results, outcomes):
    """Add to the results file, which other runs may be writing too. Returns all that it holds."""
    results.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{results}.lock"):
        known = json.loads(results.read_text(encoding="utf-8")) if results.exists() else {}
        known |= outcomes
        results.write_text(json.dumps(known, indent=1), encoding="utf-8")
    return known


def support_page(outcomes):
    outcomes = {key: outcomes[key] for key in ROWS if key in outcomes}
    failed = {key: each["cause"] for key, each in outcomes.items() if "cause" in each}
    versions = " and ".join(f"{name} {version(name)}" for name in ("torch", "onnxruntime"))
    lines = [
        INTRODUCTION.format(
            passed=len(outcomes) - len(failed), count=len(outcomes), versions=versions
        )
    ]
    for codebase, title in TITLES.items():
        lines += [f"## {title}", "", "| Model | Config | Size |", "|---|---|---|"]
        for key, row in ROWS.items():
            if row["codebase"] == codebase:
                size = outcomes[key].get("size", "fails") if key in outcomes else "not run"
                lines.append(f"| {row['model']} | `{Path(row['config']).stem}` | {size} |")
        lines.append("")
    if failed:
        lines += ["## Models that fail", ""]
        for key, cause in failed.items():
            model, codebase = ROWS[key]["model"], ROWS[key]["codebase"]
            cause = cause.partition(" Nothing was written")[0]
            lines.append(f"- {model} ({codebase}): {cause} {REMARKS.get(model, '')}".rstrip())
    return "\n".join(lines).rstrip() + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "-k",
        action="append",
        metavar="SUBSTRING",
        help="only the rows with this in CODEBASE/CONFIG; may be repeated",
    )
    parser.add_argument("--jobs", type=int, default=1, help="rows to convert at a time")
    parser.add_argument("--results", type=Path, help="a JSON file that gathers several runs")
    parser.add_argument("--write-docs", action="store_true", help="write docs/support.md")
    options = parser.parse_args()
    keys = [key for key in ROWS if any(part in key for part in options.k or [""])]
    if not keys and not options.write_docs:
        parser.error("-k matches no row")
    waiting = SimpleQueue()
    for key in keys:
        waiting.put(key)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(options.jobs) as threads:
        results = options.results or Path(folder, "results.json")
        for job in [threads.submit(_work, waiting, results) for _ in range(options.jobs)]:
            job.result()
        outcomes = _merged(results, {})
    if options.write_docs:
        (ROOT / "docs/support.md").write_text(support_page(outcomes), encoding="utf-8")
    passed = sum("size" in outcomes[key] for key in keys)
    print(f"{passed} of {len(keys)} passed")
    return int(passed < len(keys))


if __name__ == "__main__":
    sys.exit(main())
