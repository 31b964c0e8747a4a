"""Safe checkpoint reading and ONNX export of PyTorch networks, for graphport."""

from graphport_torch._checkpoint import Checkpoint, is_checkpoint, read_checkpoint
from graphport_torch._state import altered, patched, preserved_state, reference_mode
from graphport_torch._weights import limited_network, load_weights

__all__ = [
    "Checkpoint",
    "altered",
    "is_checkpoint",
    "limited_network",
    "load_weights",
    "patched",
    "preserved_state",
    "read_checkpoint",
    "reference_mode",
]
