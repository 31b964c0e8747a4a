"""torchvision's classifiers, detectors and segmenters, for graphport."""
