"""What the cache plugin adds to graphport."""

GRAPHPORT_API = 1
