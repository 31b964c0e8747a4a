"""The flags that this plugin owns."""

from __future__ import annotations

from pathlib import Path
from typing import Literal

from graphport.plugin import Options, option
from graphport_onnx.inputs import SizeText

Form = Literal["raw", "decoded", "final"]
PixelFormat = Literal["bytes", "planar-rgb", "planar-bgr"]


class FormOptions(Options):
    topic = "inputs"

    outputs: Form = option("final", "How much post-processing the graph holds.")
    # Optional, so that it has a --no- form for a source bundle that has it on.
    embed_preprocess: bool | None = option(
        False, "Take uint8 BGR pixels, [B,H,W,3], and normalise them inside the graph."
    )
    pixel_format: PixelFormat = option(
        "bytes",
        "The input format for --embed-preprocess, which this flag turns on: uint8 BGR pixels, or "
        "float32 planes "
        "[B,3,H,W] from 0 to 255, as DeepStream gives them.",
    )


class RunSizeOptions(Options):
    everyday = ("size",)
    commands = ("load", "run", "eval")

    size: SizeText | None = option(
        None, "Size to resize images to, for a bundle that takes several.", metavar="HxW"
    )


class ShowOptions(Options):
    everyday = ("min_score",)
    commands = ("load", "run")

    min_score: float | None = option(
        None,
        "Lowest score to list and draw. Default: 0.3, and all in JSON and in Python.",
        metavar="X",
        ge=0,
        le=1,
    )


class DrawOptions(Options):
    everyday = ("draw",)
    commands = ("run",)

    draw: Path | None = option(
        None,
        "Folder to write the images and videos into, with the results drawn. For one video, it "
        "may be a file such as drawn.mp4.",
        metavar="DIR",
    )


class LabelledOptions(Options):
    everyday = ("images", "annotations")
    commands = ("eval",)

    images: Path | None = option(None, "Folder of the images.", metavar="DIR")
    annotations: Path | None = option(
        None,
        "Their labels: COCO JSON, YOLO's data.yaml, a table, or a folder of labels or classes.",
        metavar="PATH",
    )
