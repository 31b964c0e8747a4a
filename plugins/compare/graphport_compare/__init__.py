"""Comparing two bundles on the same inputs."""
