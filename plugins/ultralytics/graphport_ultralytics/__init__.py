"""Ultralytics checkpoints, from YOLOv5 to YOLO26 and RT-DETR, for graphport."""
