"""Declares the task."""

from collections.abc import Iterator

from graphport.plugin import Task, hookimpl
from graphport_depth_estimation._description import DepthOptions
from graphport_vision import image_task

GRAPHPORT_API = 1


@hookimpl
def graphport_tasks() -> Iterator[Task]:
    yield image_task(
        "depth-estimation",
        "a depth for each pixel",
        description="graphport_depth_estimation:DepthEstimator",
        adapter="graphport_depth_estimation._task:DepthAdapter",
        meter="graphport_depth_estimation._metrics:DepthMeter",
        options=(DepthOptions,),
    )
