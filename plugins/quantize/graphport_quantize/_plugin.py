"""What the quantize plugin adds to graphport."""

GRAPHPORT_API = 1
