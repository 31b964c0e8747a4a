"""Declares the task."""

from collections.abc import Iterator

from graphport.plugin import Task, hookimpl
from graphport_vision import image_task

GRAPHPORT_API = 1


@hookimpl
def graphport_tasks() -> Iterator[Task]:
    yield image_task(
        "image-embedding",
        "a vector for each image",
        description="graphport_image_embedding:Embedder",
        adapter="graphport_image_embedding._task:EmbeddingAdapter",
        meter="graphport_image_embedding._task:EmbeddingMeter",
    )
