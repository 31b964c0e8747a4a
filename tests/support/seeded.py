"""Random weights that behave like trained ones, and comparing lists of detections."""

import cv2
import numpy as np
import torch

from support import PHOTOS


def photos(height, width):
    """RGB from 0 to 1, as one batch."""
    images = np.stack([cv2.resize(cv2.imread(str(each)), (width, height)) for each in PHOTOS])
    return torch.tensor(images[..., ::-1].copy()).permute(0, 3, 1, 2) / 255


def settle(model, run):
    """Give the batch norms real statistics, or the image would fade away in the first layers.

    A raised bias keeps the activations nearly linear, so that errors do not grow with depth.
    """
    norms = [each for each in model.modules() if hasattr(each, "running_var")]

    def measure(norm, inputs):
        axes = [0, *range(2, inputs[0].ndim)]
        variances = inputs[0].var(axes, unbiased=False)
        norm.running_mean.copy_(inputs[0].mean(axes))
        norm.running_var.copy_(variances + variances.mean() / 4 + 1e-6)
        norm.weight.fill_(1)
        norm.bias.fill_(1)

    hooks = [norm.register_forward_pre_hook(measure) for norm in norms]
    with torch.no_grad():
        run(model.eval())
    for hook in hooks:
        hook.remove()
    return model


def twins(boxes, scores, labels, found, pixels=0.1):
    """For each of a source's detections, the place of an equal one in ``found``, or -1."""
    boxes, scores, labels = map(np.asarray, (boxes, scores, labels))
    same = np.abs(boxes[:, None] - found.boxes).max(2) <= pixels
    same &= (gaps := np.abs(scores[:, None] - found.scores)) <= 2e-3
    same &= labels[:, None] == getattr(found, "labels", 0)
    return np.where(same.any(1), np.where(same, gaps, 1).argmin(1) if len(found) else 0, -1)


def assert_same_detections(boxes, scores, labels, found, pixels=0.1):
    """All but those that a tie decides. Returns the pairs of places."""
    places = twins(boxes, scores, labels, found, pixels)
    assert len(places) >= 3, "the source finds too little to compare"
    assert np.mean(places >= 0) >= 0.95
    assert abs(len(found) - len(places)) <= 0.05 * len(places)
    return [(row, place) for row, place in enumerate(places) if place >= 0]
