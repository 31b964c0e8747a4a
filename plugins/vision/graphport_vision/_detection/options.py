"""The flags that choose among a detector's candidates."""

from __future__ import annotations

from graphport.plugin import Options, option


class SelectionOptions(Options):
    score_threshold: float | None = option(
        None, "Lowest score of a detection. Default: the model's.", metavar="X", ge=0, le=1
    )
    iou_threshold: float | None = option(
        None, "Overlap above which NMS drops a box. Default: the model's.", metavar="X", ge=0, le=1
    )
    max_detections: int | None = option(
        None, "Most detections in an image. Default: the model's.", metavar="N", ge=1, le=100_000
    )


DETECTION_OPTIONS: tuple[type[Options], ...] = (SelectionOptions,)
