import warnings

import numpy as np

from support.seeding import photos, scaling

SIZES = ("96..160", "128x192", None)


def fit(model):
    from mmpose.datasets.datasets.utils import parse_pose_metainfo

    if hasattr(model.head, "head_module"):
        _fit_one_stage(model)
    else:
        width, height = model.head.decoder.input_size
        with scaling(model, r"^head\.(cls_[xy]|mlp_head_[xy])$"):
            model(photos(model, height, width), None, mode="tensor")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return parse_pose_metainfo({"from_file": "configs/_base_/datasets/coco.py"})


def _fit_one_stage(model):
    from mmpose.structures import PoseDataSample

    batch = photos(model, 160, 160)
    samples = [PoseDataSample(metainfo={"input_size": (160, 160)}) for _ in batch]
    with scaling(model, r"\.out_cls\.\d$", {r"\.out_cls\.\d$": -5, r"\.out_bbox\.\d$": 1}):
        model.head.predict(model.extract_feat(batch), samples, model.test_cfg)


def gist(result):
    return np.round(result.keypoint_scores[:5], 3)
