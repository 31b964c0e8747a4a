"""In mmdeploy's environment: CONFIG CHECKPOINT IMAGE FOLDER goes through its torch2onnx."""

import sys

from mmdeploy.apis import torch2onnx
from mmengine import Config

config, checkpoint, image, folder = sys.argv[1:]
model = Config.fromfile(config)
model.default_scope = "mmdet"
for step in model.test_pipeline:  # JSON has no tuples, and mmcv wants them
    for part in (step, step.get("pad_val", {})):
        part.update({key: tuple(value) for key, value in part.items() if isinstance(value, list)})
model.test_dataloader = {"dataset": {"type": "CocoDataset", "pipeline": model.test_pipeline}}
selection = {
    "score_threshold": 0.05,
    "iou_threshold": 0.6,
    "max_output_boxes_per_class": 200,
    "pre_top_k": 5000,
    "keep_top_k": 100,
    "background_label_id": -1,
}
names = {"input_names": ["input"], "output_names": ["dets", "labels"]}
deploy = {
    "onnx_config": {"type": "onnx", "opset_version": 11, "input_shape": None, **names},
    "codebase_config": {"type": "mmdet", "task": "ObjectDetection", "post_processing": selection},
    "backend_config": {"type": "onnxruntime"},
}
torch2onnx(image, folder, "end2end.onnx", Config(deploy), model, checkpoint, device="cpu")
