"""Writes programs that run a converted model without graphport."""
