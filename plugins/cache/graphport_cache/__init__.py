"""Keeps exported networks and finished bundles, and uses them again while nothing has changed."""
