"""Declares rotated detection. Detection's steps finish its graphs."""

from graphport.plugin import Postprocessor, Task, deferred
from graphport_vision._detection import DETECTION_OPTIONS
from graphport_vision._options import ShowOptions
from graphport_vision._records import IMAGE_OPTIONS, for_images

TASKS = (
    Task(
        name="rotated-detection",
        summary="boxes with an angle, scores and labels",
        described_by=("graphport_vision._detection.description:Detector",),
        options=(*IMAGE_OPTIONS, ShowOptions, *DETECTION_OPTIONS),
        plan=deferred("graphport_vision._detection.plan:plan"),
        adapter=deferred("graphport_vision._rotated.task:adapter"),
        meter=deferred("graphport_vision._rotated.metrics:RotatedMeter"),
        levers=for_images,
    ),
)
POSTPROCESSORS: tuple[Postprocessor, ...] = ()
