"""What a loader needs to describe a pose model, and the result that its predictor returns."""

from graphport_vision._pose.description import (
    Codec,
    OneStagePose,
    Poses,
    PoseTrace,
    Skeleton,
    TopDownPose,
    Warp,
    as_pose_model,
)

__all__ = [
    "Codec",
    "OneStagePose",
    "PoseTrace",
    "Poses",
    "Skeleton",
    "TopDownPose",
    "Warp",
    "as_pose_model",
]
