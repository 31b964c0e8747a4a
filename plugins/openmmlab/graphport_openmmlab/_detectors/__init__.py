"""The detectors of mmdet and mmyolo, by the way in which they predict."""

from __future__ import annotations

from graphport.plugin import RequestError, deferred
from graphport_openmmlab._detectors.registry import overridden
from graphport_openmmlab._parts import Built, Parts

#: By the class of mmdet.models whose prediction a model has.
_FAMILIES = {
    "SingleStageDetector": "one_stage:describe",
    "TwoStageDetector": "two_stage:describe",
    "CondInst": "one_stage:describe",
    "SOLO": "solo:describe",
    "SOLOv2": "solo:describe",
    "DetectionTransformer": "detr:describe",
}


def describe_detector(built: Built) -> Parts:
    kind = type(built.model)
    for parent in kind.__mro__:
        ours = parent.__module__.startswith("mmdet.") and parent.__name__ in _FAMILIES
        if ours and not overridden(kind, parent):
            parts: Parts = deferred(f"{__name__}.{_FAMILIES[parent.__name__]}")(built)
            return parts
    raise RequestError(
        f"The detector {kind.__name__} is not supported.",
        f"Supported are those that predict as one of these does: {', '.join(_FAMILIES)}.",
    )
