"""ONNX files as models that take images, for graphport."""
