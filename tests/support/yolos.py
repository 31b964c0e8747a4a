"""Seeded Ultralytics checkpoints, as its trainer saves them."""

import re

import torch

from graphport.plugin import Loader, find_record
from support.seeded import photos, settle

NAMES = {0: "cat", 1: "dog", 2: "cup"}
SIDE = 128


def library():
    """ultralytics can be imported inside this, offline and without changing other tests."""
    return find_record(Loader, "ultralytics").context()


def seeded(config, classes=3):
    from ultralytics.nn import tasks

    kinds = {
        "yoloe": tasks.YOLOESegModel if "-seg" in config else tasks.YOLOEModel,
        "world": tasks.WorldModel,
        "rtdetr": tasks.RTDETRDetectionModel,
        "-cls": tasks.ClassificationModel,
        "-seg": tasks.SegmentationModel,
        "-pose": tasks.PoseModel,
        "-obb": tasks.OBBModel,
    }
    kind = next((kinds[part] for part in kinds if part in config), tasks.DetectionModel)
    torch.manual_seed(0)
    model = kind(f"{config}.yaml", nc=classes, verbose=False)
    model.names = {label: NAMES[label] for label in range(classes)}
    features = torch.nn.functional.normalize(torch.randn(1, classes, 512), dim=2)
    if "world" in config or "yoloe" in config:
        setattr(model, "txt_feats" if "world" in config else "pe", features)
    for name, parameter in model.model[-1].named_parameters():
        if name.endswith("logit_scale"):
            parameter.data.fill_(0)
        elif re.search(r"cv2\.\d\.2\.bias", name):  # boxes of a few cells
            parameter.data.copy_(1.5 - 0.5 * torch.arange(len(parameter) // 4).repeat(4))
        elif parameter.ndim == 1 and name.endswith("bias") and ".bn." not in name:
            parameter.data.fill_(-1 if "cv3" in name or "score" in name else 0)
        elif not parameter.any():
            parameter.data.normal_(0, 0.02)
    return settle(model, lambda each: each(photos(SIDE, SIDE)))


def save(model, path, side=SIDE, **entries):
    from ultralytics.nn.tasks import guess_model_task

    training = {"imgsz": side, "task": guess_model_task(model) or "detect"}
    torch.save({"model": model.half(), "train_args": training, **entries}, path)
    return path


def checkpoint(config, folder, classes=3):
    return save(seeded(config, classes), folder / "best.pt")


def predict(path, image, **settings):
    from ultralytics import YOLO

    (result,) = YOLO(path).predict(image, rect=False, verbose=False, **settings)
    return result
