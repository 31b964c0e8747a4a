"""Runs in the toolkit's own environment, which has no graphport."""

from __future__ import annotations

import ctypes
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

#: In toolkit 2.5 this rewrite ends with an IndexError on YOLO11's attention.
_FAULTY_RULES = ["fuse_exmatmul_add_mul_exsoftmax13_exmatmul_to_sdpa"]
_PRINTED = Path("printed")
_built: list[Any] = []


def build(model: str, settings: dict[str, Any], output: str | None) -> str | None:
    """Saves the file as ``output``, or with none starts the simulator. Returns what went wrong."""
    with _PRINTED.open("wb") as file:
        os.dup2(file.fileno(), 1)
    try:
        from rknn.api import RKNN

        toolkit = RKNN(verbose=False)
        # INT8 comes from the graph's Q/DQ nodes. Some failures are raised, and some returned.
        status = (
            toolkit.config(**settings, disable_rules=_FAULTY_RULES)
            or toolkit.load_onnx(model=model)
            or toolkit.build(do_quantization=False)
            or (toolkit.export_rknn(output) if output else toolkit.init_runtime())
        )
    except Exception as error:
        *_, last = f"{type(error).__name__}: {error}".strip().splitlines()  # it may be a traceback
        return re.sub(r"\x1b\[[\d;]*m", "", last)
    _built.append(toolkit)
    return f"It returned {status}." if status else None


def lacking() -> list[str]:
    """The operators that no board has. The build succeeds, and the simulator runs them."""
    ctypes.CDLL(None).fflush(None)
    printed = _PRINTED.read_text("utf-8", "replace")
    return sorted(set(re.findall(r"No lowering found for: .*, node type = (\w+)", printed)))


def simulate(inputs: str, outputs: str) -> None:
    with np.load(inputs) as file:
        arrays = list(file.values())
    np.savez(outputs, *_built[-1].inference(inputs=arrays, data_format=["nchw"] * len(arrays)))
