"""In ultralytics' environment: exports a model at 640x640. MODEL ARGUMENTS_AS_JSON"""

import json
import os
import sys

os.environ["NNCF_CI"] = "1"  # which switches its telemetry off
sys.modules["openvino_telemetry"] = None

from ultralytics import YOLO, settings  # noqa: E402

settings.update(sync=False)
YOLO(sys.argv[1]).export(imgsz=640, **json.loads(sys.argv[2]))
