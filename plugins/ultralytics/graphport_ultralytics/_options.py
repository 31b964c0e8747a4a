"""The flags that this plugin owns."""

from graphport.plugin import Options, option


class UltralyticsOptions(Options):
    nms_free: bool = option(
        False, "Use the one-to-one head of YOLO26 or YOLOv10, which needs no NMS."
    )
