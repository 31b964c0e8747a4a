"""The MNN backend for graphport."""
