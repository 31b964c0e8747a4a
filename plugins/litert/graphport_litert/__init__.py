"""The LiteRT backend for graphport."""
