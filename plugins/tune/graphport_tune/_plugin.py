"""What the tune plugin adds to graphport."""

GRAPHPORT_API = 1
