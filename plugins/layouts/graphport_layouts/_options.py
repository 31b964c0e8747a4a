"""The flags that this plugin owns."""

from typing import Literal

from graphport.plugin import Options, option


class LayoutOptions(Options):
    topic = "inputs"

    layout: (
        Literal["yolov5", "yolov8", "yolov10", "rt-detr", "dets-labels", "boxes-scores"] | None
    ) = option(None, "How the outputs of a detector's ONNX file are laid out.")
