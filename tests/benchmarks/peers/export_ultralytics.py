"""In ultralytics' environment: writes its YOLO-World v2-S, with 80 texts, as world.onnx here."""

from pathlib import Path

from ultralytics import YOLOWorld, settings

settings.update(sync=False)
Path(YOLOWorld("yolov8s-worldv2.yaml").export(format="onnx", imgsz=640)).rename("world.onnx")
