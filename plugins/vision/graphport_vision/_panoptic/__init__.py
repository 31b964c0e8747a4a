"""Panoptic segmentation: every pixel belongs to one object, or to one kind of background."""
