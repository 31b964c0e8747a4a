import re
from functools import partial

import torch

from support.seeding import LOGIT_SPREAD, numbered_classes, photos, scaling

SIZES = ("96..160", "128..256", "320..384", "128x192", "512x512", None)
_CONFIDENT_PER_LAYER = 3
_BOX_SCORES = (
    r"^bbox_head\..*(_cls(_out|\.\d)?|cls_preds\.\d(\.\d)?|cls_convs\.\d\.\d|heatmap_head\.2"
    r"|convs_pred\.\d(\.1)?)$"
)
#: The mean that gives boxes of a sane size, where zero does not.
_BOX_MEANS = {
    r"\.(conv_reg|rtm_reg\.\d|reg_preds\.\d)$": 2.5,
    r"\.multi_level_conv_reg\.\d$": 1.0,
    r"\.retina_reg$": 0.5,
    r"\.wh_head\.2$": 8.0,
}


def fit(model):
    side = 256 if type(model).__module__.startswith("mmyolo") else 320
    with scaling(model, _BOX_SCORES, _BOX_MEANS, partial(_thin_out, model.bbox_head)):
        model(photos(model, side, side), mode="tensor")
    return numbered_classes(model.bbox_head)


def gist(result):
    return result.scores[:5].round(3)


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
