"""Declares the text tasks. The host makes their polygons and strings."""

from graphport.plugin import Postprocessor, Task, deferred
from graphport_vision._detection import NmsOptions, SelectionOptions
from graphport_vision._options import ShowOptions
from graphport_vision._records import IMAGE_OPTIONS, for_images

TASKS = (
    Task(
        name="text-detection",
        summary="a polygon around each piece of text",
        described_by=("graphport_vision._text.description:TextDetector",),
        options=(*IMAGE_OPTIONS, ShowOptions),
        plan=deferred("graphport_vision._text.detection:plan"),
        adapter=deferred("graphport_vision._text.detection:TextDetectionAdapter"),
        meter=deferred("graphport_vision._text.metrics:RegionMeter"),
        levers=for_images,
    ),
    Task(
        name="text-instance-detection",
        summary="a polygon around each piece of text, from a detector's masks",
        described_by=("graphport_vision._text.description:TextInstances",),
        options=(*IMAGE_OPTIONS, ShowOptions, SelectionOptions, NmsOptions),
        plan=deferred("graphport_vision._text.detection:plan_instances"),
        adapter=deferred("graphport_vision._text.detection:TextInstancesAdapter"),
        meter=deferred("graphport_vision._text.metrics:InstancesMeter"),
        levers=for_images,
    ),
    Task(
        name="text-recognition",
        summary="the text in an image of one word or line",
        described_by=("graphport_vision._text.description:TextRecogniser",),
        options=IMAGE_OPTIONS,
        plan=deferred("graphport_vision._text.recognition:plan"),
        adapter=deferred("graphport_vision._text.recognition:RecognitionAdapter"),
        meter=deferred("graphport_vision._text.metrics:WordMeter"),
        levers=for_images,
    ),
)
POSTPROCESSORS: tuple[Postprocessor, ...] = ()
