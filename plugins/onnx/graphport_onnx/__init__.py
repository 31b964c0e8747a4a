"""Describing a model by its tensors, the settings of its NMS, and the operators that those need."""

from graphport_onnx._nms_settings import Admission, Data, Selection, Voting
from graphport_onnx._tensors.description import describe_tensors, image_axes

#: Operators that graphport's own steps use, and that choose or branch by the data. A runtime that
#: plans all of its work ahead lacks them. Its converter names any other that it lacks.
DYNAMIC_OPERATORS = frozenset({"If", "Loop", "NonMaxSuppression", "NonZero", "RoiAlign", "TopK"})

__all__ = [
    "DYNAMIC_OPERATORS",
    "Admission",
    "Data",
    "Selection",
    "Voting",
    "describe_tensors",
    "image_axes",
]
