"""A toy segmenter, whose reference is written in torch. Its source says what it is and claims."""

import json

import cv2
import numpy as np
import torch
from torch.nn import functional

from graphport.plugin import Model
from graphport_vision import Preprocess, Segmenter, SegmenterTrace


def predict(image, size, align_corners=False, threshold=None):
    """The strongest colour of each pixel, or whether it is red enough, at a quarter of the size."""
    factor = min(size[0] / image.shape[0], size[1] / image.shape[1])
    height, width = (int(side * factor + 0.5) for side in image.shape[:2])
    pixels = np.zeros((*size, 3), np.float32)
    pixels[:height, :width] = cv2.resize(image, (width, height))[..., ::-1]
    tensor = (torch.from_numpy(pixels).permute(2, 0, 1)[None] - 100) / 50
    bilinear = {"mode": "bilinear", "align_corners": align_corners}
    scores = functional.interpolate(Painter(threshold)(tensor), size, **bilinear)
    whole = functional.interpolate(scores[..., :height, :width], image.shape[:2], **bilinear)[0]
    mask = whole[0].sigmoid() > threshold if threshold else whole.argmax(0)
    return SegmenterTrace(tensor.numpy(), scores.numpy(), mask.int().numpy())


class Painter(torch.nn.Module):
    def __init__(self, threshold):
        super().__init__()
        self.channels = 1 if threshold else 3

    def forward(self, images):
        return functional.avg_pool2d(images[:, : self.channels], 4)


def load(source, request):
    truth, claimed = json.loads(source.text.removeprefix("painter:"))
    preprocess = Preprocess(
        size=(64, 64), resize="fit-half-up", color_order="RGB", mean=(100,) * 3, std=(50,) * 3
    )
    return Model(
        name="painter",
        task="segmentation",
        framework="torch",
        network=Painter(truth.get("threshold")),
        outputs=("logits",),
        description=Segmenter(preprocess=preprocess, **truth | claimed).as_json(),
        reference=lambda image, canvas: predict(image, canvas.size, **truth),
        labels=("other", "red") if "threshold" in truth else ("red", "green", "blue"),
    )
