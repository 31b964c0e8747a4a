"""The semantic segmentation task."""
