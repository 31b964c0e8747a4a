"""Safe checkpoint reading and ONNX export of PyTorch networks, for graphport."""
