"""Timing bundles, and finding the fastest one that keeps the accuracy budget."""
