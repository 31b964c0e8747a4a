from pathlib import Path
from typing import Literal

from graphport.plugin import Options, option

Chip = Literal[
    "rk2118", "rk3562", "rk3566", "rk3568", "rk3576", "rk3588",
    "rv1103", "rv1103b", "rv1106", "rv1106b", "rv1126b",
]  # fmt: skip


class RknnOptions(Options):
    rknn_chip: Chip = option("rk3588", "The chip that the file is for.")
    rknn_pixels: bool = option(
        True, "Let the file normalise its input, so that it takes pixels from 0 to 255."
    )
    rknn_optimize: int = option(
        2, "How far the toolkit rewrites the graph. 3 can cost accuracy.", metavar="N", ge=0, le=3
    )


class ToolkitOptions(Options):
    commands = ("convert", "verify", "run", "eval", "load")
    run_code = ("rknn_python",)

    rknn_python: Path | None = option(
        None,
        "The Python of an environment with rknn-toolkit2. Default: $GRAPHPORT_RKNN_PYTHON.",
        metavar="PATH",
    )
