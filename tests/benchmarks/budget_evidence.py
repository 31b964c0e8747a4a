"""How often the budget's rule passes a bad model and a good one, for docs/reference/benchmarks.md.

Images are drawn from a labelled set, with replacement. A model's true drop is that on the whole
set, with labels. It needs the reference data, and fails if a bad model passes once in 20 tries.
"""

import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np
from accuracy_budget import MODELS

import graphport
from graphport.plugin import Request, load_plugins, open_bundle
from graphport_quantize import _statistics as evidence

TRIES, OVER = 200, 2
#: The contrasts at which bad models are calibrated, their method, and a good one's unseen images.
#: None leaves out the tries, whose bootstraps take too long with 80 classes.
TRIALS = {
    "scrfd-500m": ((1 / 3, 1 / 4), "mse", 33),
    "rtmdet-nano": ((1 / 1.5,), "equalized", 42),
    "yolov5n": ((1 / 4,), "mse", None),
}


def tallies(bundles, images, annotations):
    """The meter, and for each bundle and image a tally without labels and one with them."""
    request, found, truths = Request({"images": [images], "annotations": annotations}), [], {}
    for bundle in bundles:
        opened = open_bundle(load_plugins(), bundle, "load", {})
        adapter, session = opened.adapter, opened.session(opened.start())
        meter, rows = opened.task.meter(adapter, request), []
        for path in adapter.user_inputs(request, ()):
            feed = adapter.network_feed(sample := adapter.prepare(path))
            (outputs,) = session.run([feed])
            if path not in truths:  # the first bundle is the FP32 one
                truths[path] = meter.guess(outputs, feed, sample), meter.label(path, sample)
            result = meter.read(outputs, feed, sample)
            rows.append([meter.tally(truth, result) for truth in truths[path]])
        found.append(rows)
    return meter, found


def passes(meter, before, after, column, count, budget):
    random, passed = np.random.default_rng(0), 0
    for _ in range(TRIES):
        drawn = random.integers(len(before), size=count)
        sides = [meter.scorer([rows[n][column] for n in drawn]) for rows in (before, after)]
        if sides[0](np.ones(count)) - sides[1](np.ones(count)) <= budget:
            drop = evidence.estimate_drop(*sides, count, 1, all_or_nothing=False)
            passed += evidence.needed_budget(drop.value, drop.interval, enough=True) <= budget
    return passed / TRIES


def measure(name, folder):
    source, (images, annotations), options = MODELS[name]
    contrasts, method, unseen = TRIALS[name]
    base = graphport.convert(source, folder / "fp32", outputs="raw", **options)
    models = {"good": graphport.convert(base, folder / "good", precision="int8", images=images)}
    for contrast in contrasts:
        (faint := folder / f"faint{contrast:.2f}").mkdir()
        for path in sorted(images.rglob("*.jpg"))[:16]:
            pixels = (cv2.imread(str(path)) - 128.0) * contrast + 128
            cv2.imwrite(str(faint / f"{path.stem}.png"), pixels.astype(np.uint8))
        bad = {"precision": "int8", "images": faint, "calibration_method": method, "verify": False}
        models[faint.name] = graphport.convert(base, f"{faint}-int8", **bad)
    meter, (before, *others) = tallies([base, *models.values()], images, annotations)
    worst = 0
    for title, after in zip(models, others, strict=True):
        once = np.ones(len(before))
        drop, estimate = (
            meter.scorer([r[column] for r in before])(once)
            - meter.scorer([r[column] for r in after])(once)
            for column in (1, 0)
        )
        good, share = title == "good", models[title].manifest.budget.share
        print(f"{name}, {title}: true drop {drop:.2f}, estimate {estimate:.2f}, {share}% quantized")
        if not unseen:
            continue
        count, budget = (unseen, 1) if good else (evidence.FEWEST_FOR_A_METRIC, drop - OVER)
        shares = [passes(meter, before, after, column, count, budget) for column in (1, 0)]
        print(
            f"  budget {budget:.2f}, {count} unseen images: "
            f"passes {shares[0]:.1%} with labels, {shares[1]:.1%} without",
            flush=True,
        )
        worst = worst if good else max(worst, *shares)
    return worst


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as place:
        worst = [
            measure(name, Path(tempfile.mkdtemp(dir=place))) for name in sys.argv[1:] or TRIALS
        ]
    sys.exit(max(worst) >= 0.05)
