"""What a loader needs to describe a pose model, and the result that its predictor returns."""

from graphport_vision._pose.description import (
    Codec,
    OneStagePose,
    PoseTrace,
    Skeleton,
    TopDownPose,
    Warp,
)
from graphport_vision._pose.result import Poses

__all__ = ["Codec", "OneStagePose", "PoseTrace", "Poses", "Skeleton", "TopDownPose", "Warp"]
