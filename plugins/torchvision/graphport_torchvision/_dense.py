"""Classifiers and segmenters, with the transforms of their stock weights."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import interpolate

from graphport.plugin import NetworkReference, Tensors, note
from graphport_torch import altered, reference_mode
from graphport_torchvision._weights import Built
from graphport_vision import (
    Canvas,
    Classifier,
    ClassifierTrace,
    Segmenter,
    SegmenterTrace,
    SizeRule,
    TaskOptions,
    Varying,
)

#: The shorter side alone decides a segmenter's size.
_NO_LIMIT = 2**14


def describe(built: Built, options: TaskOptions) -> dict[str, Any]:
    preset, classifies = built.stock.transforms(), built.task == "classification"
    resized = preset.resize_size[0]
    rule = {
        "library": "pillow",
        "interpolation": preset.interpolation.value,
        **{
            key: [round(255 * value, 9) for value in getattr(preset, key)]
            for key in ("mean", "std")
        },
    }
    reshaped = options.stated.keys() & {"size", "resize"}
    keys: dict[str, Any] = {}
    if classifies:
        side = preset.crop_size[0]
        rule |= {"size": (side, side), "resize": "cover", "placement": "center"}
        if resized != side and "resize" not in reshaped:
            rule["crop_fraction"] = side / (resized + 0.5)  # the half keeps it from rounding down
        keys = {"size_rule": SizeRule(fixed=True)}
    else:
        varying = None if reshaped else Varying(limits=(_NO_LIMIT, resized), rounding="detr")
        rule |= {"size": (resized, resized), "varying": varying}
    kind = Classifier if classifies else Segmenter
    own, count = kind.for_module(len(built.labels))
    description = options.describe(kind, rule, keys | own)
    network = built.network if classifies else _Logits(built.network)
    reference: Any = partial(_classify if classifies else _segment, built.network, preset)
    if options.preprocess or options.task_settings or own:
        reference = NetworkReference(partial(_run, network))
    if not (built.is_stock or options.preprocess):
        note(
            f"The pre-processing is that of {built.stock}. If your weights were trained with "
            "another, state it with --preprocess."
        )
    return {
        "network": network,
        "outputs": ("logits",),
        "description": description.as_json(),
        "reference": reference,
        "labels": ("0", "1") if count > len(built.labels) else built.labels,
    }


class _Logits(nn.Module):
    """A segmenter without its last resize, which follows in the graph."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Any:
        features = self.model.backbone(images)
        return self.model.classifier(features.get("out", features))


@reference_mode()
def _run(network: nn.Module, feeds: Tensors) -> Tensors:
    return {"logits": network(torch.tensor(feeds["images"])).numpy()}


def _picture(image: NDArray[np.uint8]) -> Image.Image:
    return Image.fromarray(np.ascontiguousarray(image[..., ::-1]))


@reference_mode()
def _classify(model: Any, preset: Any, image: NDArray[np.uint8], canvas: Canvas) -> ClassifierTrace:
    tensor = preset(_picture(image))[None]
    logits = model(tensor)
    return ClassifierTrace(tensor.numpy(), logits.numpy(), logits.softmax(1).numpy())


@reference_mode()
def _segment(model: Any, preset: Any, image: NDArray[np.uint8], canvas: Canvas) -> SegmenterTrace:
    resizing = preset if canvas.own else altered(preset, resize_size=list(canvas.size))
    tensor = resizing(_picture(image))[None]
    scores = model(tensor)["out"]
    mask = interpolate(scores, image.shape[:2], mode="bilinear")[0].argmax(0)
    return SegmenterTrace(tensor.numpy(), scores.numpy(), mask.int().numpy())
