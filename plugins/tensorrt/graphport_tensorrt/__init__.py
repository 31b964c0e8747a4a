"""The TensorRT backend for graphport."""
