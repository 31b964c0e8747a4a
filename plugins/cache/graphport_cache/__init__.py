"""Keeps results between conversions, and adds `convert cache`."""
