"""The task for plain tensors, for plugins that extend it. Importing this loads numpy."""

from graphport_onnx._tensors.description import DetectionOutputs
from graphport_onnx._tensors.task import TensorAdapter

__all__ = ["DetectionOutputs", "TensorAdapter"]
