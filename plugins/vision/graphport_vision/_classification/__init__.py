"""Declares classification, and the step that finishes its graphs."""

from graphport.plugin import Postprocessor, deferred
from graphport_vision._options import ShowOptions
from graphport_vision._records import image_task, when

TASKS = (
    image_task(
        "classification",
        "a score for each class",
        description="graphport_vision._classification.description:Classifier",
        options=(ShowOptions,),
        adapter="graphport_vision._classification.task:ClassificationAdapter",
        meter="graphport_vision._classification.metrics:ClassificationMeter",
    ),
)
POSTPROCESSORS = (
    Postprocessor(
        name="class-scores",
        summary="turns a classifier's logits into scores",
        applies=when("classification", "decoded", "final"),
        run=deferred("graphport_vision._classification.graph:attach_scores"),
        order=20,
    ),
)
