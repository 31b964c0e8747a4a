"""Converts and verifies the models of zoo.tsv, with seeded weights. Run by `nox -s zoo`.

Each is converted as users do it, with no flags. With --small, it gets a dynamic batch, small sizes
and every runtime.
"""

import argparse
import csv
import json
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial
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
from openmmlab.zoo_page import support_page  # noqa: E402
from support import PHOTOS, ROOT  # noqa: E402
from support.measuring import measure  # noqa: E402
from support.running import operators  # noqa: E402

with (HERE / "zoo.tsv").open(encoding="utf-8") as table:
    ROWS = {f"{r['codebase']}/{r['config']}": r for r in csv.DictReader(table, delimiter="\t")}

RESULTS = {"stock": HERE / "zoo.json", "small": HERE / "zoo_small.json"}
#: A row is stopped at twice the time that it should take at most.
LIMIT = 1200
#: On a small input PointRend refines every point, which hides how it chooses among them.
OWN_SIZES = {"PointRend": ("320x640",)}
#: ViT-L takes over 20 GB at the batch of five that a free one is verified with.
OWN_BATCHES = {"SETR": "1..2"}
#: Beside OpenVINO it takes over 23 GB even so.
OWN_RUNTIMES = {"SETR": ("onnxruntime",)}
RUNTIMES = ("onnxruntime", "openvino", "tensorrt")


def convert(checkpoint, folder, sizes, backends=("onnxruntime",), batch="dynamic", **options):
    """With the first of the sizes that the model takes."""
    options |= {"openvino_shapes": 0} if "openvino" in backends else {}
    for size in sizes:
        try:
            return graphport.convert(
                checkpoint, folder, batch=batch, size=size, backend=backends, **options
            )
        except graphport.RequestError as error:
            if size == sizes[-1] or not error.cause.startswith("This model takes"):
                raise
    raise AssertionError("there is no size to try")


def check(row, folder, backends=("onnxruntime",)):
    """Raises unless the row passes. Returns its bundle."""
    # Only the workers pay for importing torch.
    from support import seeding
    from support.openmmlab import seeded_checkpoint

    seeder, checkpoint = seeding.of_task(row["task"]), folder / "model.pth"
    if not checkpoint.exists():
        if row.get("may be refused"):
            _raise_any_refusal(row, folder)
        seeded_checkpoint(checkpoint, row["codebase"], row["config"], task=row["task"])
    sizes = OWN_SIZES.get(row["model"]) or seeder.SIZES
    batch, options = OWN_BATCHES.get(row["model"], "dynamic"), getattr(seeder, "OPTIONS", {})
    bundle = convert(checkpoint, folder / "out", sizes, backends, batch, **options)
    _require_results(bundle, seeder)
    return bundle


def _require_results(bundle, seeder):
    assert bundle.verified, [each for each in bundle.manifest.checks if each.status != "passed"]
    # Of one size, or their masks could not be equal.
    sides = getattr(seeder, "PHOTO_SIZE", (256, 192))
    photos = [np.asarray(Image.open(photo).resize(sides))[..., ::-1] for photo in PHOTOS[:2]]
    description, size = bundle.manifest.description, None
    if description["size"] == "dynamic" and hasattr(seeder, "QUICK_SIZE"):
        size = tuple(max(side, description["size_rule"]["smallest"]) for side in seeder.QUICK_SIZE)
    with graphport.load(bundle, backend="onnxruntime", size=size) as predict:
        results = predict([*photos, np.zeros_like(photos[0])])
    json.dumps([each.to_json() for each in results], allow_nan=False)
    first, second = map(seeder.gist, results[:2])
    assert first.size, "the first photo gives no result"
    assert second.size, "the second photo gives no result"
    assert not np.array_equal(first, second), "both photos give the same result"


def _cause(error, place):
    return brief(error, 600).replace(place, "").partition(" Nothing was written")[0]


def stock_outcome(row, place):
    """The command with no flags: "yes" or why not, with its time and memory."""
    from support import seeding
    from support.openmmlab import seeded_checkpoint

    checkpoint, out = Path(place, "model.pth"), Path(place, "out")
    seeded_checkpoint(checkpoint, row["codebase"], row["config"], None, row["task"], True)
    command = Path(sys.executable).with_name("convert"), checkpoint, "-o", out, "--json"
    run = measure(*command, limit=LIMIT, check=False, env=os.environ | {"GRAPHPORT_CACHE_MB": "0"})
    outcome = {"seconds": round(run.seconds), "gigabytes": round(run.memory / 1e9, 1)}
    if run.seconds > LIMIT:
        return outcome | {"onnxruntime": f"It was stopped after {LIMIT // 60} minutes."}
    if run.status:
        error = json.loads(run.stdout)["error"]
        cause = " ".join(f"{error['stage']}: {error['cause']}".replace(place, "").split())
        return outcome | {"onnxruntime": cause}
    bundle = graphport.Bundle(out)
    description = bundle.manifest.description
    outcome |= {"size": description["size"], "usual": description["preprocess"]["size"]}
    try:
        _require_results(bundle, seeding.of_task(row["task"]))
    except Exception as error:
        return outcome | {"onnxruntime": _cause(error, place)}
    return outcome | {"onnxruntime": "yes"}


def _raise_any_refusal(row, folder):
    """A model that is refused before its weights are read needs none, and may not take seeding."""
    import torch

    from support.openmmlab import stock_config

    torch.save({"state_dict": {"backbone.nothing": torch.zeros(1)}}, empty := folder / "empty.pth")
    config = stock_config(row["codebase"], row["config"])
    try:
        graphport.convert(empty, folder / "out", config=config, loader="openmmlab")
    except graphport.RequestError as error:
        if "do not fit the network" not in error.cause:
            raise


def _build_engine(bundle, folder, more):
    options = {"batch": "1..4", "optimization_level": 0, "tensorrt_version": "rtx", "verify": False}
    source, inside = bundle, operators(bundle.file(bundle.manifest.network))
    if "NonMaxSuppression" in inside and "RoiAlign" not in inside:  # RTX has neither
        # This network has NMS inside, whose form is chosen as it is exported.
        source, options["size"] = folder.with_name("model.pth"), bundle.manifest.description["size"]
        options |= more
    built = graphport.convert(source, folder, backend="tensorrt", **options)
    assert (built.path / "tensorrt/model.engine").stat().st_size


def small_outcome(runtimes, row, place):
    """For each runtime that was tried: "yes", or why not."""
    folder, outcome, bundle = Path(place), {}, None
    runtimes = OWN_RUNTIMES.get(row["model"], runtimes)

    # Together first, as the source then runs only once.
    backends = [each for each in runtimes if each != "tensorrt"]
    while backends and not bundle:
        try:
            bundle = check(row, folder, tuple(backends))
        except Exception as error:
            outcome[backends.pop()] = _cause(error, place)
    if not bundle:
        return {"onnxruntime": outcome["onnxruntime"]}
    outcome |= dict.fromkeys(backends, "yes")
    outcome["size"] = bundle.manifest.description["size"]
    outcome["batch"] = str(bundle.manifest.batch)
    if "tensorrt" in runtimes:
        try:
            from support import seeding

            more = getattr(seeding.of_task(row["task"]), "OPTIONS", {})
            _build_engine(bundle, folder / "engine", more)
            outcome["tensorrt"] = "yes"
        except Exception as error:
            outcome["tensorrt"] = _cause(error, place)
    return outcome


def _work(rows, waiting, results, outcome_of):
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
                        outcome = process.submit(outcome_of, rows[key], folder).result()
                    except BrokenProcessPool:
                        outcome, alive = {"onnxruntime": "The process crashed."}, False
                _merged(results, {key: outcome})
                verdict = "ok" if outcome["onnxruntime"] == "yes" else "FAILED"
                seconds = time.monotonic() - started
                print(verdict, key, f"({seconds:.0f} s)", outcome, flush=True)


def _merged(results, outcomes):
    """Add to the results file, which other runs may be writing too. Returns all that it holds."""
    results.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(Path(tempfile.gettempdir(), "graphport-zoo.lock")):
        known = json.loads(results.read_text(encoding="utf-8")) if results.exists() else {}
        known |= outcomes
        results.write_text(json.dumps(known, indent=1, sort_keys=True) + "\n", encoding="utf-8")
    return known


def run_rows(rows, jobs, outcome_of, results=None):
    """The outcome of each row, with those that the results file already held."""
    waiting = SimpleQueue()
    for key in rows:
        waiting.put(key)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(jobs) as threads:
        results = results or Path(folder, "zoo.json")
        for job in [threads.submit(_work, rows, waiting, results, outcome_of) for _ in range(jobs)]:
            job.result()
        return _merged(results, {})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "-k",
        action="append",
        metavar="SUBSTRING",
        help="only the rows with this in CODEBASE/CONFIG; may be repeated",
    )
    parser.add_argument("--small", action="store_true", help="a dynamic batch and every runtime")
    parser.add_argument("--jobs", type=int, default=1, help="with --small: rows at a time")
    parser.add_argument(
        "--runtimes", type=int, choices=(1, 2, 3), default=3, help=f"the first few of {RUNTIMES}"
    )
    parser.add_argument("--results", type=Path, help="a JSON file that gathers several runs")
    parser.add_argument(
        "--write-docs",
        action="store_true",
        help="store the outcomes, and write docs/reference/support.md",
    )
    options = parser.parse_args()
    keys = [key for key in ROWS if any(part in key for part in options.k or [""])]
    if not keys and not options.write_docs:
        parser.error("-k matches no row")
    if options.jobs > 1 and not options.small:
        parser.error("rows that run side by side cannot be timed; add --small")
    stored = RESULTS["small" if options.small else "stock"]
    results = options.results or (stored if options.write_docs else None)
    small = partial(small_outcome, RUNTIMES[: options.runtimes])
    rows = {key: ROWS[key] for key in keys}
    outcomes = run_rows(rows, options.jobs, small if options.small else stock_outcome, results)
    if options.write_docs:
        page = support_page(ROWS, *(_merged(file, {}) for file in RESULTS.values()))
        (ROOT / "docs/reference/support.md").write_text(page, encoding="utf-8")
    passed = sum(outcomes[key]["onnxruntime"] == "yes" for key in keys)
    print(f"{passed} of {len(keys)} passed")
    return int(passed < len(keys))


if __name__ == "__main__":
    sys.exit(main())
