"""ONNX files and bundles as sources, and graph simplification, for graphport."""
