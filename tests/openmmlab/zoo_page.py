"""docs/support.md, from the outcomes of zoo.py."""

import re
from collections import defaultdict
from importlib.metadata import version
from itertools import groupby
from pathlib import Path

RUNTIMES = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO", "tensorrt": "TensorRT-RTX"}
INTRODUCTION = """\
# Supported OpenMMLab models

`nox -s zoo` writes this page. Of {count} models, {onnxruntime} are verified in ONNX Runtime and
{openvino} in OpenVINO, and TensorRT-RTX builds {tensorrt}. The versions are
{versions}.

Each stock config below is given **seeded weights, not trained ones**. It passes if the bundle is
verified against the codebase's own prediction, its results for two photos are not empty and differ,
and a black image beside them gives a valid result. That shows that the architecture converts; it
says nothing about accuracy. Engines are built in FP32 for batches of 1 to 4, and are **not run**.

The size in brackets is the `--size` of that conversion. Small ranges keep the run short, and are
not limits. Where the size is not dynamic, the model refused a free one. For the same reason,
two-stage models get 100 proposals and 20 masks, DINO 100 queries, and rotated models 100 candidates
a level. MaskFormer's thresholds are lowered, so that seeded weights give segments. SETR is tried in
ONNX Runtime alone, since beside OpenVINO its verification takes over 23 GB.
"""
HEADER = (
    "| Model | Config | Dynamic batch | Dynamic size | ONNX Runtime | OpenVINO | TensorRT-RTX |"
)


def support_page(rows, outcomes):
    counts = {
        runtime: sum(outcomes.get(key, {}).get(runtime) == "yes" for key in rows)
        for runtime in RUNTIMES
    }
    names = ("torch", "onnxruntime", "openvino", "tensorrt-rtx")
    versions = ", ".join(f"{name} {version(name)}" for name in names)
    lines = [INTRODUCTION.format(count=len(rows), versions=versions, **counts)]
    for (codebase, task), keys in groupby(rows, lambda k: (rows[k]["codebase"], rows[k]["task"])):
        lines += [f"## {codebase}: {task.replace('-', ' ')}", "", HEADER, "|---" * 7 + "|"]
        lines += [_line(rows[key], outcomes.get(key, {})) for key in keys]
        lines.append("")
    for runtime, title in RUNTIMES.items():
        models = defaultdict(list)
        for key, row in rows.items():
            if (cause := outcomes.get(key, {}).get(runtime, "yes")) != "yes":
                models[_gist(cause)].append(f"{row['model']} ({row['codebase']})")
        if models:
            causes = (f"- {', '.join(each)}: {cause}" for cause, each in models.items())
            lines += [f"## What fails with {title}", "", *causes, ""]
    return "\n".join(lines).rstrip() + "\n"


def _line(row, outcome):
    cells = ["", ""]
    if size := outcome.get("size"):
        cells = ["yes" if outcome["batch"] == "dynamic" else f"yes ({outcome['batch']})"]
        cells.append(f"{'yes' if '..' in size else 'no'} ({size})")
    for runtime in RUNTIMES:
        success = "built" if runtime == "tensorrt" else "verified"
        cells.append({"yes": success, None: "not run"}.get(outcome.get(runtime), "**no**"))
    return f"| {row['model']} | `{Path(row['config']).stem}` | {' | '.join(cells)} |"


def _gist(cause):
    """Without the error's class and the nodes' names, so that like causes are listed once."""
    return re.sub(r"^\w+Error: | \((node )?['/][^)]*\)", "", cause)
