import re
from functools import partial

import numpy as np
import torch

from graphport_openmmlab._detectors.decoding_heads import unmask
from support.seeding import LOGIT_SPREAD, numbered_classes, photos, scaling

SIZES = ("96..160", "128..256", "320..384", "128x192", "512x512", None)
_CONFIDENT_PER_LAYER = 3
_BOX_SCORES = (
    r"^bbox_head\..*(_cls(_out|\.\d)?|cls_preds\.\d(\.\d)?|cls_convs\.\d\.\d|heatmap_head\.2"
    r"|convs_pred\.\d(\.1)?)$|^bbox_head\.cls_score$"
)
#: The mean that gives boxes of a sane size, where zero does not.
_BOX_MEANS = {
    r"\.(conv_reg|tood_reg|rtm_reg\.\d|reg_preds\.\d)$": 2.5,
    r"\.multi_level_conv_reg\.\d$": 1.0,
    r"\.retina_reg$": 0.5,
    r"\.rtm_ang\.\d$": 0.3,
    r"\.wh_head\.2$": 8.0,
}


#: Those of the heads that mmdet's two-stage models, DETRs and SOLO have.
_OTHER_SCORES = r"(rpn_cls|fc_cls|cls_branches\.\d|conv_logits|mask_head\.conv_cls|cls_embed)$"


def fit(model):
    if not _is_dense(model):
        return fit_by_predicting(model)
    unmask(model.bbox_head)
    side = 256 if type(model).__module__.startswith("mmyolo") else 320
    with scaling(model, _BOX_SCORES, _BOX_MEANS, partial(_thin_out, model.bbox_head)):
        features = model.extract_feat(photos(model, side, side))
        model.bbox_head(features)
        if getattr(model, "with_mask", False):
            model.mask_head.mask_feature_head(features)
    return numbered_classes(model.bbox_head)


def _is_dense(model):
    return getattr(model, "bbox_head", None) and not hasattr(model, "num_queries")


def fit_by_predicting(model, side=224, then=None):
    """For models whose layers run only as part of a whole prediction."""
    from mmdet.structures import DetDataSample

    shapes = dict.fromkeys(("img_shape", "ori_shape", "batch_input_shape"), (side, side))
    samples = [DetDataSample(metainfo={**shapes, "scale_factor": (1.0, 1.0)}) for _ in range(2)]
    with scaling(model, _OTHER_SCORES, then=then or favour_background):
        model.predict(photos(model, side, side)[:2], samples)
    heads = ("panoptic_fusion_head", "roi_head", "bbox_head", "mask_head")
    return numbered_classes(next(filter(None, (getattr(model, name, None) for name in heads))))


def lead_over_background(logits):
    return logits[..., :-1].amax(-1) - logits[..., -1]


def favour_background(name, layer, logits):
    """Few rows or cells should be objects."""
    if re.search(r"roi_head.*fc_cls$", name):
        lead = lead_over_background(logits)
        # A cascade takes the mean of its stages, which seldom agree.
        layer.bias[-1] += lead.quantile(0.3 if re.search(r"\d\.fc_cls$", name) else 0.9)
    elif re.search(r"(reg_branches\.\d\.4|fc_reg\.layers\.2|sampling_offsets)$", name):
        # Each layer of a DETR samples where the one before has pointed, which blows up rounding.
        layer.weight *= 0.1
        layer.bias *= 0.1
    elif re.search(r"(cls_branches\.\d|mask_head\.conv_cls)$", name):
        layer.bias -= logits.flatten(1).topk(_CONFIDENT_PER_LAYER).values[:, -1].mean()


def gist(result):
    # A DETR's queries may all have one score, to three places.
    return np.append(result.scores[:50].round(3), result.labels[:50])


def _thin_out(head, name, layer, logits):
    """Lower the class scores, until a photo has only a few above one half."""
    if not re.search(_BOX_SCORES, name):
        return
    channels = torch.arange(layer.out_channels)
    # YOLO heads put a box and an objectness before the classes of each anchor.
    classes = channels % (head.num_classes + 5) >= 5 if "convs_pred" in name else channels >= 0
    if "cls_convs" in name:
        # SSD's last class is the background, which the others compete with.
        classes = channels % (head.num_classes + 1) < head.num_classes
        layer.bias[~classes] += LOGIT_SPREAD
    best = logits[:, classes].flatten(1).topk(_CONFIDENT_PER_LAYER).values
    layer.bias[classes] -= best[:, -1].mean()
