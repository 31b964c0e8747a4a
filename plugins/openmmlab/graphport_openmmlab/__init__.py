"""OpenMMLab models for graphport, and the way to teach it another detection head."""

from graphport_openmmlab._detectors.registry import HeadParts, describer_of, register_head

__all__ = ["HeadParts", "describer_of", "register_head"]
