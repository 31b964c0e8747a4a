"""Declares classification, and the step that finishes its graphs."""

from graphport.plugin import Postprocessor, Task, deferred
from graphport_vision._options import ShowOptions
from graphport_vision._records import IMAGE_OPTIONS, for_images, when

TASKS = (
    Task(
        name="classification",
        summary="a score for each class",
        described_by=("graphport_vision._classification.description:Classifier",),
        options=(*IMAGE_OPTIONS, ShowOptions),
        plan=deferred("graphport_vision._classification.task:plan"),
        adapter=deferred("graphport_vision._classification.task:ClassificationAdapter"),
        meter=deferred("graphport_vision._classification.metrics:ClassificationMeter"),
        levers=for_images,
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
