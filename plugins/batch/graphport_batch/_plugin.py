"""What the batch plugin adds to graphport."""

GRAPHPORT_API = 1
