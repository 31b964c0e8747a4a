"""Declares rotated detection. Detection's steps finish its graphs."""

from graphport_vision._detection import DETECTION_OPTIONS
from graphport_vision._options import ShowOptions
from graphport_vision._records import image_task

TASKS = (
    image_task(
        "rotated-detection",
        "boxes with an angle, scores and labels",
        description="graphport_vision._detection.description:Detector",
        options=(ShowOptions, *DETECTION_OPTIONS),
        plan="graphport_vision._detection.plan:plan",
        adapter="graphport_vision._rotated.task:adapter",
        meter="graphport_vision._rotated.metrics:RotatedMeter",
    ),
)
