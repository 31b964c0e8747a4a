"""Summaries, the report, the place of a fault, and what is installed."""
