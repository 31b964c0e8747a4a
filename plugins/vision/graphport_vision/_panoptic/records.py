"""Declares panoptic segmentation. The host merges the masks."""

from graphport.plugin import Postprocessor, Task, deferred
from graphport_vision import _levers
from graphport_vision._detection.options import NmsOptions, SelectionOptions
from graphport_vision._records import IMAGE_OPTIONS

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
        meter=deferred("graphport_vision._budget.panoptic:PanopticMeter"),
        levers=_levers.for_images,
    ),
)
POSTPROCESSORS = (
    Postprocessor(
        name="hide-attention",
        summary="keeps the cells that a segmenter's queries attend to out of its outputs",
        applies=lambda c: c.model.task == TASKS[0].name and bool(c.plan.description.get("choices")),
        run=deferred("graphport_vision._panoptic.queries:hide_attention"),
        order=15,
    ),
)
