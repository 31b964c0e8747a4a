"""OpenMMLab models for graphport, and the way to teach it another detection head."""

from graphport_openmmlab._detectors.registry import HeadParts, register_head

__all__ = ["HeadParts", "register_head"]
