import re

import numpy as np

from support.seeding import detection

SIZES = ("96..160",)


def fit(model):
    layer, last = getattr(getattr(model, "panoptic_head", None), "cls_embed", None), {}
    if layer is None:
        return detection.fit_by_predicting(model, 160, _sharpen)
    strict = model.test_cfg.get("iou_thr", 0.8) > 0.5
    with layer.register_forward_hook(lambda _, inputs, output: last.update(inputs=inputs)):
        meta = detection.fit_by_predicting(model, 160, _shrink_masks if strict else _sharpen)
    # The decoder's layers share it. It was fitted to the first, and the last gives the result.
    lead = detection.lead_over_background(layer(*last["inputs"]))
    if (lead.amax(-1) < 0).any():
        layer.bias[-1] += lead.quantile(0.5, dim=-1).min() - 2
    return meta


def gist(result):
    return np.array(result.areas()) // 16


def _shrink_masks(name, layer, output):
    """A query must win most of its mask. One constant channel on each side lowers all masks."""
    if name.endswith(("pixel_decoder.mask_feature", "mask_embed.4")):
        layer.weight[0] = 0
        layer.bias[0] = 3 if "feature" in name else -3
    else:
        _sharpen(name, layer, output)


def _sharpen(name, layer, output):
    """Scores must be high for a query to take part, and its mask must not be all of the image."""
    if re.search(r"(fc_cls|cls_embed)$", name):
        layer.weight *= 3
        layer.bias *= 3
        lead = detection.lead_over_background(3 * output)
        layer.bias[-1] += lead.quantile(0.9 if "fc_cls" in name else 0.5)
    elif name.endswith("semantic_head.conv_logits"):
        layer.bias[3:] -= 20  # or no kind of stuff would be large enough
    else:
        detection.favour_background(name, layer, output)
