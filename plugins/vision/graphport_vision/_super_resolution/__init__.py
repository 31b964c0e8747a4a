"""Declares super-resolution, and the steps that finish its graphs."""

from graphport.plugin import Postprocessor, Task, deferred
from graphport_vision._records import IMAGE_OPTIONS, for_images, when

TASKS = (
    Task(
        name="super-resolution",
        summary="a larger image",
        described_by=("graphport_vision._super_resolution.description:Upscaler",),
        options=IMAGE_OPTIONS,
        plan=deferred("graphport_vision._super_resolution.task:plan"),
        adapter=deferred("graphport_vision._super_resolution.task:UpscalingAdapter"),
        meter=deferred("graphport_vision._super_resolution.metrics:UpscalingMeter"),
        levers=for_images,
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
