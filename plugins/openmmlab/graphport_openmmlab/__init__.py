"""OpenMMLab models for graphport."""
