"""Safe checkpoint reading and ONNX export of PyTorch networks, for graphport."""

from graphport_torch._building import limited_network
from graphport_torch._checkpoint import Checkpoint, is_checkpoint, read_checkpoint
from graphport_torch._inference import reference_mode
from graphport_torch._weights import load_weights

__all__ = [
    "Checkpoint",
    "is_checkpoint",
    "limited_network",
    "load_weights",
    "read_checkpoint",
    "reference_mode",
]
