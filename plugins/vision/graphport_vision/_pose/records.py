"""Declares the pose tasks, and the steps that finish their graphs."""

from graphport.plugin import Postprocessor, Task, deferred
from graphport_vision import _levers
from graphport_vision._detection.options import NmsOptions, SelectionOptions
from graphport_vision._options import ShowOptions
from graphport_vision._pose.options import BoxOptions, DetectorOptions
from graphport_vision._records import IMAGE_OPTIONS, when

TASKS = (
    Task(
        name="pose",
        summary="the keypoints of the person in each box (top-down)",
        described_by=("graphport_vision._pose.description:TopDownPose",),
        options=(*IMAGE_OPTIONS, BoxOptions, DetectorOptions),
        plan=deferred("graphport_vision._pose.top_down:plan"),
        adapter=deferred("graphport_vision._pose.top_down:TopDownAdapter"),
        meter=deferred("graphport_vision._budget.pose:TopDownMeter"),
        levers=_levers.for_images,
    ),
    Task(
        name="one-stage-pose",
        summary="the people in an image, each with a box and keypoints",
        described_by=("graphport_vision._pose.description:OneStagePose",),
        options=(*IMAGE_OPTIONS, ShowOptions, SelectionOptions, NmsOptions),
        plan=deferred("graphport_vision._pose.one_stage:plan"),
        adapter=deferred("graphport_vision._pose.one_stage:OneStageAdapter"),
        meter=deferred("graphport_vision._budget.pose:OneStageMeter"),
        levers=_levers.for_images,
    ),
)
POSTPROCESSORS = (
    Postprocessor(
        name="keypoints",
        summary="finds a top-down model's keypoints in its maps",
        applies=when("pose", "final"),
        run=deferred("graphport_vision._pose.graph:attach_keypoints"),
        order=20,
    ),
)
