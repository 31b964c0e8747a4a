"""What the diagnostics plugin adds to graphport."""

GRAPHPORT_API = 1
