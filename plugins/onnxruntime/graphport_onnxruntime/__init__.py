"""The ONNX Runtime backend for graphport."""
