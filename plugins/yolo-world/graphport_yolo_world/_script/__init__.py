"""The stand-in for upstream's deploy/export_onnx.py: its command line, and its tensors."""
