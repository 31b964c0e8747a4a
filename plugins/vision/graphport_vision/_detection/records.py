"""Declares detection, and the steps that finish its graphs."""

from graphport.plugin import Postprocessor, Task, deferred
from graphport_vision import _levers
from graphport_vision._detection.options import DETECTION_OPTIONS
from graphport_vision._options import ShowOptions
from graphport_vision._prompts.options import PromptLimitOptions, PromptOptions
from graphport_vision._records import IMAGE_OPTIONS, when

TASKS = (
    Task(
        name="detection",
        summary="boxes with scores and labels, and keypoints or masks where the model has them",
        options=(
            *IMAGE_OPTIONS,
            ShowOptions,
            *DETECTION_OPTIONS,
            PromptOptions,
            PromptLimitOptions,
        ),
        plan=deferred("graphport_vision._prompts.plan:plan"),
        adapter=deferred("graphport_vision._prompts.task:adapter"),
        meter=deferred("graphport_vision._budget.detection:meter"),
        levers=_levers.for_detectors,
    ),
)
POSTPROCESSORS = (
    Postprocessor(
        name="decode",
        summary="turns a detector's maps into boxes and scores",
        applies=when("detection", "decoded", "final"),
        run=deferred("graphport_vision._detection.graph:attach_decoding"),
        order=20,
    ),
    Postprocessor(
        name="nms",
        summary="batched non-maximum suppression in standard operators",
        applies=when("detection", "final"),
        run=deferred("graphport_vision._detection.nms_graph:attach_nms"),
        order=30,
    ),
    Postprocessor(
        name="instance-masks",
        summary="makes a mask for each detection",
        applies=lambda conversion: (
            when("detection", "final")(conversion)
            and bool(conversion.plan.description["decoding"].get("masks"))
        ),
        run=deferred("graphport_vision._detection.mask_graph:attach_masks"),
        order=40,
    ),
)
