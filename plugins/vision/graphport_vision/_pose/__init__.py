"""Declares the pose tasks: their flags, and the step that finishes a top-down graph."""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import PlainValidator

from graphport.plugin import Options, Postprocessor, deferred, option
from graphport_vision._detection import NmsOptions, SelectionOptions
from graphport_vision._options import ShowOptions
from graphport_vision._records import image_task, when

_FORMAT = "give x1,y1,x2,y2 for each box"


def _boxes(value: Any) -> tuple[tuple[float, ...], ...]:
    import numpy as np  # not at the top, since every command imports this module

    if isinstance(value, str):
        value = re.findall(r"[^\s,;()\[\]]+", value) or "none"
    try:
        numbers = np.asarray(value, float)
    except (TypeError, ValueError):
        raise ValueError(_FORMAT) from None
    if numbers.size % 4 or (numbers.ndim > 1 and numbers.shape[1:] != (4,)):
        raise ValueError(_FORMAT)
    boxes = tuple(map(tuple, numbers.reshape(-1, 4).tolist()))
    for x1, y1, x2, y2 in boxes:
        if not (0 < x2 - x1 < math.inf and 0 < y2 - y1 < math.inf):
            raise ValueError(f"{_FORMAT}, with x1 below x2 and y1 below y2")
    return boxes


class BoxOptions(Options):
    commands = ("load", "run")

    boxes: Annotated[Any, PlainValidator(_boxes)] = option(
        None,
        "Where the people are, for a top-down pose model: x1,y1,x2,y2 for each, in the image's "
        "pixels. Default: the whole image is one box.",
        metavar="X1,Y1,X2,Y2,...",
    )


class DetectorOptions(Options):
    commands = ("load", "run", "eval")

    detector: Path | None = option(
        None, "A detector's bundle that finds the boxes for a pose model.", metavar="BUNDLE"
    )
    detector_class: str | None = option(
        None,
        "Which class of --detector to use. Default: person, or its only class.",
        metavar="NAME",
    )
    detector_score: float = option(
        0.3, "Lowest score of a box that is taken from --detector.", metavar="X", ge=0, le=1
    )


TASKS = (
    image_task(
        "pose",
        "the keypoints of the person in each box (top-down)",
        description="graphport_vision._pose.description:TopDownPose",
        options=(BoxOptions, DetectorOptions),
        plan="graphport_vision._pose.task:plan_top_down",
        adapter="graphport_vision._pose.task:TopDownAdapter",
        meter="graphport_vision._pose.metrics:TopDownMeter",
    ),
    image_task(
        "one-stage-pose",
        "the people in an image, each with a box and keypoints",
        description="graphport_vision._pose.description:OneStagePose",
        options=(ShowOptions, SelectionOptions, NmsOptions),
        plan="graphport_vision._pose.task:plan_one_stage",
        adapter="graphport_vision._pose.task:one_stage_adapter",
        meter="graphport_vision._pose.metrics:OneStageMeter",
    ),
)
POSTPROCESSORS = (
    Postprocessor(
        name="keypoints",
        summary="finds a top-down model's keypoints in its maps",
        applies=when("pose", "final"),
        run=deferred("graphport_vision._pose.graph:attach_keypoints"),
        order=20,
    ),
)
