"""ONNX graphs as PyTorch programs, for graphport."""
