"""Declares panoptic segmentation. The host merges the masks."""

from functools import partial

from graphport.plugin import Postprocessor, Task, deferred
from graphport_vision._detection import NmsOptions, SelectionOptions
from graphport_vision._records import IMAGE_OPTIONS, for_images

TASKS = (
    Task(
        name="panoptic-segmentation",
        summary="a segment for each object, and for each kind of background",
        described_by=(
            "graphport_vision._panoptic.description:QuerySegmenter",
            "graphport_vision._panoptic.description:StackedSegmenter",
        ),
        options=(*IMAGE_OPTIONS, SelectionOptions, NmsOptions),
        plan=deferred("graphport_vision._panoptic.task:plan"),
        adapter=deferred("graphport_vision._panoptic.task:adapter"),
        meter=deferred("graphport_vision._panoptic.metrics:PanopticMeter"),
        levers=for_images,
    ),
)
POSTPROCESSORS = (
    Postprocessor(
        name="hide-attention",
        summary="keeps the cells that a segmenter's queries attend to out of its outputs",
        applies=lambda c: c.model.task == TASKS[0].name and bool(c.plan.description.get("choices")),
        run=partial(deferred("graphport_vision._graph_ops:keep_first"), count=2),
        order=15,
    ),
)
