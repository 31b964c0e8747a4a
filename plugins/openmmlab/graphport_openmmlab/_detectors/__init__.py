"""One-stage detectors of mmdet and mmyolo."""
