"""Declares super-resolution, and the steps that finish its graphs."""

from graphport.plugin import Postprocessor, deferred
from graphport_vision._records import image_task, when

TASKS = (
    image_task(
        "super-resolution",
        "a larger image",
        description="graphport_vision._super_resolution.description:Upscaler",
        adapter="graphport_vision._super_resolution.task:UpscalingAdapter",
        meter="graphport_vision._super_resolution.metrics:UpscalingMeter",
    ),
)
POSTPROCESSORS = (
    Postprocessor(
        name="levels",
        summary="undoes the normalisation of an upscaled image",
        applies=when("super-resolution", "decoded", "final"),
        run=deferred("graphport_vision._super_resolution.graph:attach_levels"),
        order=20,
    ),
    Postprocessor(
        name="pixels",
        summary="rounds an upscaled image to bytes",
        applies=when("super-resolution", "final"),
        run=deferred("graphport_vision._super_resolution.graph:attach_pixels"),
        order=30,
    ),
)
