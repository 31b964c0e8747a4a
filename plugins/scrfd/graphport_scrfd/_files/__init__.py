"""Published ONNX files as sources. Nothing here imports torch."""
