"""The ncnn backend for graphport."""
