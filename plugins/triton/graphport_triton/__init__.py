"""Model repositories for Triton Inference Server, from graphport bundles."""
