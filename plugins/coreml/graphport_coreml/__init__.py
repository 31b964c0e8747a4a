"""The Core ML backend for graphport."""
