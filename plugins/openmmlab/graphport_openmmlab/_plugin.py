"""Declares the OpenMMLab loader, and the deploy command with its contracts."""

GRAPHPORT_API = 1
