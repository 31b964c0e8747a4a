import re

import numpy as np

from support.seeding import detection

SIZES = ("96..160",)


def fit(model):
    return detection.fit_by_predicting(model, 160, _sharpen)


def gist(result):
    return np.array(result.areas()) // 16


def _sharpen(name, layer, output):
    """Scores must be high for a query to take part, and its mask must not be all of the image."""
    if re.search(r"(fc_cls|cls_embed)$", name):
        layer.weight *= 3
        layer.bias *= 3
        logits = 3 * output.flatten(0, -2)
        layer.bias[-1] += (logits[:, :-1].amax(1) - logits[:, -1]).quantile(
            0.9 if "fc_cls" in name else 0.5
        )
    elif name.endswith("semantic_head.conv_logits"):
        layer.bias[3:] -= 20  # or no kind of stuff would be large enough
    else:
        detection.favour_background(name, layer, output)
