"""Checkpoints of OpenMMLab's stock configs, with seeded weights whose results follow the image.

A freshly initialised network often gives one output for any image, and then every export matches.
So each layer is scaled to what reaches it from the shipped photos.
"""

import re
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

from graphport_openmmlab._stack import import_codebase
from support import PHOTOS

_SIDES = {"mmdet": 320, "mmyolo": 256, "mmpretrain": 224, "mmseg": 128}
_LAYERS = (nn.Linear, nn.Conv2d, nn.ConvTranspose2d)
_BATCH_NORM = nn.modules.batchnorm._BatchNorm
_NORMS = (_BATCH_NORM, nn.GroupNorm, nn.LayerNorm)
_HIDDEN_SPREAD, _LOGIT_SPREAD = 0.5, 2.5
_CONFIDENT_PER_LAYER = 3

# Output layers, by their names.
_LOGITS = r"^head\.(.*\.)?(fc|\w*head)$|conv_seg$"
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


def stock_config(codebase, config):
    """The path of a config in the installed wheel."""
    return Path(import_codebase(codebase).__file__).parent / ".mim" / "configs" / config


def seeded_checkpoint(path, codebase, config, overrides=None):
    """Write a checkpoint as mmengine does. ``overrides`` has dotted keys, as --cfg-options does."""
    file = stock_config(codebase, config)
    from mmengine import MODELS, Config, DefaultScope
    from mmengine.model import revert_sync_batchnorm

    settings = Config.fromfile(file)
    settings.merge_from_dict(overrides or {})
    text = settings.pretty_text
    with torch.random.fork_rng(), torch.no_grad(), DefaultScope.overwrite_default_scope(codebase):
        torch.manual_seed(0)
        if "data_preprocessor" in settings:
            settings.model.setdefault("data_preprocessor", settings.data_preprocessor)
        model = revert_sync_batchnorm(MODELS.build(settings.model))
        model.eval()
        _initialise(model)
        _calibrate(model, codebase)
    count = next(
        each.num_classes for each in _head(model).modules() if hasattr(each, "num_classes")
    )
    meta = {"cfg": text, "dataset_meta": {"classes": tuple(f"kind {n}" for n in range(count))}}
    torch.save({"meta": meta, "state_dict": model.state_dict()}, path)
    return path


def _head(model):
    names = ("bbox_head", "roi_head", "decode_head", "head")
    return next(getattr(model, name) for name in names if hasattr(model, name))


def _initialise(model):
    for module in model.modules():
        for name, tensor in module.named_parameters(recurse=False):
            if isinstance(module, _NORMS):
                # With most units above zero, a deep network does not blow up rounding errors.
                tensor.uniform_(0.4, 0.6)
            elif "bias" in name:
                tensor.normal_(0, 0.1)
            elif isinstance(module, _LAYERS):
                tensor.normal_(0, tensor[0].numel() ** -0.5)
            elif type(module).__name__ == "L2Norm":
                tensor.uniform_(10, 20)
            elif tensor.min() == tensor.max():
                # Gates, scales and embeddings that start at a constant, often at zero.
                tensor.uniform_(0.5, 1) if tensor.ndim < 2 else tensor.normal_(0, 0.1)


def _calibrate(model, codebase):
    side = _SIDES[codebase]
    pixels = np.stack([Image.open(photo).convert("RGB").resize((side, side)) for photo in PHOTOS])
    batch = torch.from_numpy(pixels).permute(0, 3, 1, 2).float().contiguous()
    preprocessor = model.data_preprocessor
    batch = (batch - getattr(preprocessor, "mean", 0)) / getattr(preprocessor, "std", 1)
    hooks = {}

    def once(name, step):
        def hook(*arguments):
            # A layer that several levels share is scaled to the first.
            hooks.pop(name).remove()
            return step(model, name, *arguments)

        return hook

    for name, module in model.named_modules():
        if isinstance(module, _BATCH_NORM):
            hooks[name] = module.register_forward_pre_hook(once(name, _fit_statistics))
        elif isinstance(module, _LAYERS):
            hooks[name] = module.register_forward_hook(once(name, _fit_layer))
    if codebase == "mmseg":
        shapes = dict.fromkeys(("img_shape", "ori_shape", "pad_shape"), (side, side))
        model.encode_decode(batch, [shapes] * len(batch))
    else:
        model(batch, mode="tensor")


def _moments(values, axis):
    """Each channel's mean and variance. The floor keeps near-constant ones from being blown up."""
    rows = values.movedim(axis, 0).flatten(1)
    return rows.mean(1), rows.var(1, unbiased=False) + 0.03 * rows.square().mean() + 1e-12


def _fit_statistics(model, name, norm, inputs):
    norm.running_mean, norm.running_var = _moments(inputs[0], 1)


def _fit_layer(model, name, layer, inputs, output):
    mean, variance = _moments(output, -1 if isinstance(layer, nn.Linear) else 1)
    if layer.bias is None:
        layer.weight *= _HIDDEN_SPREAD / output.square().mean().sqrt()
        return layer.forward(*inputs)
    gives_logits = re.search(f"{_LOGITS}|{_BOX_SCORES}", name)
    gain = (_LOGIT_SPREAD if gives_logits else _HIDDEN_SPREAD) / variance.mean().sqrt()
    wanted = next((value for key, value in _BOX_MEANS.items() if re.search(key, name)), 0)
    layer.weight *= gain
    layer.bias.copy_((layer.bias - mean) * gain + wanted)
    if re.search(_BOX_SCORES, name):
        _thin_out(model.bbox_head, name, layer, layer.forward(*inputs))
    return layer.forward(*inputs)


def _thin_out(head, name, layer, logits):
    """Lower the class scores, until a photo has only a few above one half."""
    channels = torch.arange(layer.out_channels)
    # YOLO heads put a box and an objectness before the classes of each anchor.
    classes = channels % (head.num_classes + 5) >= 5 if "convs_pred" in name else channels >= 0
    if "cls_convs" in name:
        # SSD's last class is the background, which the others compete with.
        classes = channels % (head.num_classes + 1) < head.num_classes
        layer.bias[~classes] += _LOGIT_SPREAD
    best = logits[:, classes].flatten(1).topk(_CONFIDENT_PER_LAYER).values
    layer.bias[classes] -= best[:, -1].mean()
