"""mmpose's models."""

from __future__ import annotations

from graphport_openmmlab._parts import Built, Parts, require_known
from graphport_openmmlab._pose.one_stage import describe_one_stage
from graphport_openmmlab._pose.top_down import describe_top_down

_ESTIMATORS = {
    "TopdownPoseEstimator": describe_top_down,
    "BottomupPoseEstimator": describe_one_stage,
}


def describe_pose(built: Built) -> Parts:
    kind = require_known(built.model, "predict", _ESTIMATORS)
    require_known(built.model, "add_pred_to_datasample", (kind,))
    return _ESTIMATORS[kind](built)
