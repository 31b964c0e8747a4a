"""Declares panoptic segmentation. The host merges the masks."""

from dataclasses import replace
from functools import partial

from graphport.plugin import Postprocessor, deferred
from graphport_vision._detection import NmsOptions, SelectionOptions
from graphport_vision._records import image_task

_QUERIES = "graphport_vision._panoptic.description:QuerySegmenter"
_STACKED = "graphport_vision._panoptic.description:StackedSegmenter"
_TASK = image_task(
    "panoptic-segmentation",
    "a segment for each object, and for each kind of background",
    description=_QUERIES,
    options=(SelectionOptions, NmsOptions),
    plan="graphport_vision._panoptic.task:plan",
    adapter="graphport_vision._panoptic.task:adapter",
    meter="graphport_vision._panoptic.metrics:PanopticMeter",
)
TASKS = (replace(_TASK, described_by=(_QUERIES, _STACKED)),)
POSTPROCESSORS = (
    Postprocessor(
        name="hide-attention",
        summary="keeps the cells that a segmenter's queries attend to out of its outputs",
        applies=lambda c: c.model.task == _TASK.name and bool(c.plan.description.get("choices")),
        run=partial(deferred("graphport_vision._graph_ops:keep_first"), count=2),
        order=15,
    ),
)
