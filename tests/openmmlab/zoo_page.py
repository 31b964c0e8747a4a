"""docs/reference/support.md, from the outcomes of zoo.py."""

import re
from collections import defaultdict
from importlib.metadata import version
from itertools import groupby
from pathlib import Path

SMALL = {"onnxruntime": "Dynamic batch", "openvino": "OpenVINO", "tensorrt": "TensorRT-RTX"}
INTRODUCTION = """\
# Supported models

This page lists OpenMMLab's models, and then [the other families](#other-families).

`nox -s zoo` writes it. Each stock config below is given **random weights, not trained
ones**. It passes if the bundle is verified against the codebase's own prediction, its results for
two photos are not empty and differ, and a black image beside them gives a valid result. That shows
that the architecture converts; it says nothing about accuracy. The versions are
{versions}.

**With no flags**, {stock} of {count} models are verified in ONNX Runtime{not_run}. The
command is `convert model.pth`, with the config's own size and limits. Time and peak memory are
those of the whole command, on two cores of an AMD EPYC. Some rows had AVX-512 and others did not,
so the times are only a guide. A dynamic size is shown with its usual height and width.

**The last three columns** come from a second conversion, with `--batch dynamic` and small sizes
(`nox -s zoo -- --small --write-docs`). There, {onnxruntime} are verified in ONNX Runtime and
{openvino} in OpenVINO, and TensorRT-RTX builds {tensorrt}. Engines are built in FP32 for batches of
1 to 4, and are **not run**. To keep that run short, two-stage models get 100 proposals and 20
masks, DINO 100 queries, and rotated models 100 candidates a level. MaskFormer's thresholds are
lowered, and SETR is tried in ONNX Runtime alone.
"""
COLUMNS = ("Model", "Config", "With no flags", "Size", "Time", "Memory", *SMALL.values())


def support_page(rows, stock, small):
    def passed(outcomes, runtime):
        return sum(outcomes.get(key, {}).get(runtime) == "yes" for key in rows)

    counts = {runtime: passed(small, runtime) for runtime in SMALL}
    counts |= {"count": len(rows), "stock": passed(stock, "onnxruntime")}
    missing = len(rows.keys() - stock.keys())
    names = ("torch", "onnxruntime", "openvino", "tensorrt-rtx")
    versions = ", ".join(f"{name} {version(name)}" for name in names)
    not_run = f", and {missing} are not run" if missing else ""
    lines = [INTRODUCTION.format(versions=versions, not_run=not_run, **counts)]
    for (codebase, task), keys in groupby(rows, lambda k: (rows[k]["codebase"], rows[k]["task"])):
        lines += [f"## {codebase}: {task.replace('-', ' ')}", ""]
        lines += [f"| {' | '.join(COLUMNS)} |", "|---" * len(COLUMNS) + "|"]
        lines += [_line(rows[key], stock.get(key, {}), small.get(key, {})) for key in keys]
        lines.append("")
    parts = [("no flags", stock, "onnxruntime"), ("a dynamic batch", small, "onnxruntime")]
    parts += [(SMALL[runtime], small, runtime) for runtime in ("openvino", "tensorrt")]
    for title, outcomes, runtime in parts:
        models = defaultdict(list)
        for key, row in rows.items():
            if (cause := outcomes.get(key, {}).get(runtime, "yes")) != "yes":
                models[_gist(cause)].append(f"{row['model']} ({row['codebase']})")
        if models:
            causes = (f"- {', '.join(each)}: {cause}" for cause, each in models.items())
            lines += [f"## What fails with {title}", "", *causes, ""]
    lines.append(Path(__file__).with_name("other_families.md").read_text(encoding="utf-8"))
    return "\n".join(lines).rstrip() + "\n"


def _line(row, stock, small):
    def verdict(outcome, runtime):
        success = "built" if runtime == "tensorrt" else "verified"
        return {"yes": success, None: "not run"}.get(outcome.get(runtime), "**no**")

    size = stock.get("size", "")
    if size == "dynamic" or ".." in size:
        size = f"dynamic ({'x'.join(map(str, stock['usual']))})"
    cost = [f"{stock['seconds']} s", f"{stock['gigabytes']} GB"] if "seconds" in stock else [""] * 2
    cells = [row["model"], f"`{Path(row['config']).stem}`", verdict(stock, "onnxruntime"), size]
    cells += [*cost, *(verdict(small, runtime) for runtime in SMALL)]
    if small.get("batch", "dynamic") != "dynamic":
        cells[-len(SMALL)] += f" ({small['batch']})"
    return f"| {' | '.join(cells)} |"


def _gist(cause):
    """Without the error's class and the nodes' names, so that like causes are listed once."""
    return re.sub(r"^\w+Error: | \((node )?['/][^)]*\)", "", cause)
