"""Declares the text tasks. The host makes their polygons and strings."""

from graphport_vision._detection import NmsOptions, SelectionOptions
from graphport_vision._options import ShowOptions
from graphport_vision._records import image_task

TASKS = (
    image_task(
        "text-detection",
        "a polygon around each piece of text",
        description="graphport_vision._text.description:TextDetector",
        options=(ShowOptions,),
        adapter="graphport_vision._text.detection:TextDetectionAdapter",
        meter="graphport_vision._text.metrics:RegionMeter",
    ),
    image_task(
        "text-instance-detection",
        "a polygon around each piece of text, from a detector's masks",
        description="graphport_vision._text.description:TextInstances",
        options=(ShowOptions, SelectionOptions, NmsOptions),
        plan="graphport_vision._text.detection:plan_instances",
        adapter="graphport_vision._text.detection:TextInstancesAdapter",
        meter="graphport_vision._text.metrics:InstancesMeter",
    ),
    image_task(
        "text-recognition",
        "the text in an image of one word or line",
        description="graphport_vision._text.description:TextRecogniser",
        adapter="graphport_vision._text.recognition:RecognitionAdapter",
        meter="graphport_vision._text.metrics:WordMeter",
    ),
)
