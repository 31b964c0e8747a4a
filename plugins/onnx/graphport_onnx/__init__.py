"""What a loader needs to describe a model by its tensors, and the settings of a graph's NMS."""

from graphport_onnx._nms_settings import Admission, Data, Selection, Voting
from graphport_onnx._tensors.description import describe_tensors, image_axes

__all__ = ["Admission", "Data", "Selection", "Voting", "describe_tensors", "image_axes"]
