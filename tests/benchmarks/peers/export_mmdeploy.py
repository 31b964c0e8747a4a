"""In mmdeploy's environment: CONFIG CHECKPOINT IMAGE FOLDER goes through its torch2onnx.

Like graphport, it takes any size where the model's own pipeline gives many.
"""

import sys

from mmdeploy.apis import torch2onnx
from mmengine import Config

config, checkpoint, image, folder = sys.argv[1:]
model = Config.fromfile(config)
graph = {"type": "onnx", "opset_version": 11, "input_shape": None, "input_names": ["input"]}
if config.endswith(".json"):
    model.default_scope = "mmdet"
    for step in model.test_pipeline:  # JSON has no tuples, and mmcv wants them
        for part in (step, step.get("pad_val", {})):
            part.update({k: tuple(value) for k, value in part.items() if isinstance(value, list)})
    model.test_dataloader = {"dataset": {"type": "CocoDataset", "pipeline": model.test_pipeline}}
else:
    graph["dynamic_axes"] = {"input": {2: "height", 3: "width"}}
if model.default_scope == "mmseg":
    graph["output_names"] = ["output"]
    codebase = {"type": "mmseg", "task": "Segmentation", "with_argmax": True}
else:
    selection = {
        "score_threshold": 0.05,
        "iou_threshold": 0.6,
        "max_output_boxes_per_class": 200,
        "pre_top_k": 5000,
        "keep_top_k": 100,
        "background_label_id": -1,
    }
    graph["output_names"] = ["dets", "labels"]
    codebase = {"type": "mmdet", "task": "ObjectDetection", "post_processing": selection}
deploy = {
    "onnx_config": graph,
    "codebase_config": codebase,
    "backend_config": {"type": "onnxruntime"},
}
torch2onnx(image, folder, "end2end.onnx", Config(deploy), model, checkpoint, device="cpu")
