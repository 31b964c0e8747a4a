import warnings

import numpy as np

from support.seeding import photos, scaling

SIZES = ("96..160", "128x192", None)


def fit(model):
    from mmpose.datasets.datasets.utils import parse_pose_metainfo

    width, height = model.head.decoder.input_size
    with scaling(model, r"^head\.(cls_[xy]|mlp_head_[xy])$"):
        model(photos(model, height, width), None, mode="tensor")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return parse_pose_metainfo({"from_file": "configs/_base_/datasets/coco.py"})


def gist(result):
    return np.round(result.keypoint_scores[:5], 3)
