"""Seeded weights whose results follow the image.

A freshly initialised network often gives one output for any image, and then every export matches.
So each layer is scaled to what reaches it from the shipped photos.

There is a module for each task of the zoo, named after it. It has:

- ``fit(model)``, which scales an initialised model and gives the checkpoint's ``dataset_meta``;
- ``gist(result)``, an array that rounding errors alone would not change; empty for no result;
- ``SIZES``, the values of --size to try in turn until the model takes one. None is its own;
- where they are not the usual ones, ``OPTIONS`` of the conversion, ``PHOTO_SIZE``, ``QUICK_SIZE``;
- where building would download something, ``offline(settings)``, which gives others to build with.
"""

import re
from contextlib import contextmanager
from importlib import import_module

import numpy as np
import torch
from PIL import Image
from torch import nn

from support import PHOTOS

_LAYERS = (nn.Linear, nn.Conv2d, nn.ConvTranspose2d)
_BATCH_NORM = nn.modules.batchnorm._BatchNorm
_NORMS = (_BATCH_NORM, nn.GroupNorm, nn.LayerNorm)
_HIDDEN_SPREAD, LOGIT_SPREAD = 0.5, 2.5


def of_task(task):
    return import_module(f"{__name__}.{task.replace('-', '_')}")


def numbered_classes(head):
    count = next(each.num_classes for each in head.modules() if hasattr(each, "num_classes"))
    return {"classes": tuple(f"kind {n}" for n in range(count))}


def initialise(model):
    for module in model.modules():
        for name, tensor in module.named_parameters(recurse=False):
            if isinstance(module, _NORMS):
                # With most units above zero, a deep network does not blow up rounding errors.
                tensor.uniform_(0.4, 0.6)
            elif "bias" in name:
                tensor.normal_(0, 0.1)
            elif isinstance(module, _LAYERS):
                tensor.normal_(0, tensor[0].numel() ** -0.5)
            elif name == "level_embed":  # which starts as whatever was in the memory
                tensor.normal_()
            elif type(module).__name__ == "L2Norm":
                tensor.uniform_(10, 20)
            elif tensor.min() == tensor.max():
                # Gates, scales and embeddings that start at a constant, often at zero.
                tensor.uniform_(0.5, 1) if tensor.ndim < 2 else tensor.normal_(0, 0.1)


def photos(model, height, width):
    """The shipped photos as a batch, normalised as the model's data preprocessor does it."""
    pixels = np.stack([Image.open(each).convert("RGB").resize((width, height)) for each in PHOTOS])
    batch = torch.from_numpy(pixels).permute(0, 3, 1, 2).float().contiguous()
    preprocessor = model.data_preprocessor
    batch = batch[:, : len(getattr(preprocessor, "mean", "rgb"))]
    return (batch - getattr(preprocessor, "mean", 0)) / getattr(preprocessor, "std", 1)


@contextmanager
def scaling(model, logits, means=None, then=None):
    """Within this, each layer is scaled when it first runs. Names are matched by patterns.

    ``logits`` get a wider spread, and ``means`` are those other than zero.
    ``then(name, layer, output)`` may change a layer that has a bias further.
    """
    hooks = {}

    def fit_statistics(name, norm, inputs):
        norm.running_mean, norm.running_var = _moments(inputs[0], 1)

    def fit_layer(name, layer, inputs, output):
        if layer.bias is None:
            layer.weight *= _HIDDEN_SPREAD / output.square().mean().sqrt()
            return layer.forward(*inputs)
        mean, variance = _moments(output, -1 if isinstance(layer, nn.Linear) else 1)
        spread = LOGIT_SPREAD if re.search(logits, name) else _HIDDEN_SPREAD
        gain = spread / variance.mean().sqrt()
        wanted = next((value for key, value in (means or {}).items() if re.search(key, name)), 0)
        layer.weight *= gain
        layer.bias.copy_((layer.bias - mean) * gain + wanted)
        if then:
            then(name, layer, layer.forward(*inputs))
        return layer.forward(*inputs)

    def once(name, step):
        def hook(*arguments):
            # A layer that several levels share is scaled to the first.
            hooks.pop(name).remove()
            return step(name, *arguments)

        return hook

    for name, module in model.named_modules():
        if isinstance(module, _BATCH_NORM):
            hooks[name] = module.register_forward_pre_hook(once(name, fit_statistics))
        elif isinstance(module, _LAYERS):
            hooks[name] = module.register_forward_hook(once(name, fit_layer))
    yield
    for hook in hooks.values():
        hook.remove()


def _moments(values, axis):
    """Each channel's mean and variance. The floor keeps near-constant ones from being blown up."""
    rows = values.movedim(axis, 0).flatten(1)
    return rows.mean(1), rows.var(1, unbiased=False) + 0.03 * rows.square().mean() + 1e-12
