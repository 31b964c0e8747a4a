"""mmdet's panoptic models."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphport.plugin import deferred
from graphport_openmmlab._parts import Built, Parts, require_known
from graphport_vision.panoptic import Segments

_MODELS = {"TwoStagePanopticSegmentor": "fpn", "MaskFormer": "maskformer"}


def describe_panoptic(built: Built) -> Parts:
    module = _MODELS[require_known(built.model, "predict", _MODELS)]
    parts: Parts = deferred(f"{__name__}.{module}:describe")(built)
    return parts


def as_segments(found: Any, head: Any) -> Segments:
    """From mmdet's map, in which a pixel has its class plus a multiple for its object."""
    from mmdet.evaluation.functional import INSTANCE_OFFSET

    codes, places = np.unique(found.sem_seg[0].numpy(), return_inverse=True)
    labels = (codes % INSTANCE_OFFSET).astype(np.int32)
    real = labels < head.num_classes
    numbers = np.where(real, real.cumsum() - 1, -1).astype(np.int32)
    mask = numbers[places].reshape(found.sem_seg.shape[1:])
    return Segments(mask, labels[real], labels[real] < head.num_things_classes)
