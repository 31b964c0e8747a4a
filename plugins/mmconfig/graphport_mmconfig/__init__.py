"""Reads OpenMMLab config files as data, for graphport."""
