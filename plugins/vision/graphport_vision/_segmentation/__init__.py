"""Declares semantic segmentation, and the steps that finish its graphs."""

from graphport.plugin import Conversion, Pass, Postprocessor, deferred
from graphport_vision._records import image_task, when


def _slides(conversion: Conversion) -> bool:
    description = conversion.plan.description
    return conversion.model.task == "segmentation" and bool(description.get("windows"))


TASKS = (
    image_task(
        "segmentation",
        "a class for each pixel",
        description="graphport_vision._segmentation.description:Segmenter",
        adapter="graphport_vision._segmentation.task:SegmentationAdapter",
        meter="graphport_vision._segmentation.metrics:SegmentationMeter",
    ),
)
PASSES = (
    Pass(
        name="window-batch",
        summary="keeps a segmenter's windows in one batch, where the backend has no such loops",
        applies=lambda c: _slides(c) and not c.capabilities.layers_in_loops,
        run=deferred("graphport_vision._segmentation.windows:keep_in_one_batch"),
        scope="network",
        order=10,
    ),
)
POSTPROCESSORS = (
    Postprocessor(
        name="window-loop",
        summary="runs a segmenter's sliding windows one after another",
        applies=lambda c: _slides(c) and c.capabilities.layers_in_loops,
        run=deferred("graphport_vision._segmentation.windows:run_in_a_loop"),
        order=5,
    ),
    Postprocessor(
        name="hide-choices",
        summary="keeps the points that a segmenter refines out of its outputs",
        applies=lambda c: c.model.task == "segmentation" and len(c.model.outputs) > 1,
        run=deferred("graphport_vision._graph_ops:keep_first"),
        order=15,
    ),
    Postprocessor(
        name="pixel-scores",
        summary="resizes a segmenter's logits to the input's size",
        applies=when("segmentation", "decoded", "final"),
        run=deferred("graphport_vision._segmentation.graph:attach_scores"),
        order=20,
    ),
    Postprocessor(
        name="mask",
        summary="picks the class of each pixel",
        applies=when("segmentation", "final"),
        run=deferred("graphport_vision._segmentation.graph:attach_mask"),
        order=30,
    ),
)
