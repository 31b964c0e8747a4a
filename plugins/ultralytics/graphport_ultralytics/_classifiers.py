"""Classifiers, with the transforms that they were saved with."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from ultralytics.data import augment

from graphport.plugin import RequestError
from graphport_torch import reference_mode
from graphport_torch.pickled import Pickled
from graphport_ultralytics import _steps as steps
from graphport_ultralytics._checkpoint import Checkpoint
from graphport_vision import Canvas, Classifier, ClassifierTrace, Preprocess

_USUAL_SIDE = 224


def describe(checkpoint: Checkpoint) -> dict[str, Any]:
    size = checkpoint.size(_USUAL_SIDE)
    if checkpoint.channels != 3:
        raise _unknown(checkpoint, "grey images")
    rule = Preprocess.model_validate(
        {"size": size, "color_order": "RGB", "placement": "center"}
        | _stored_steps(checkpoint, size)
    )
    network = _Network(checkpoint.network)
    with reference_mode():
        classes = network(torch.zeros(1, 3, 32, 32)).shape[1]
    return {
        "task": "classification",
        "network": network,
        "outputs": ("logits",),
        "description": Classifier(preprocess=rule).as_json(),
        "reference": partial(_trace, checkpoint.network, rule),
        "labels": checkpoint.labels(classes),
    }


def _stored_steps(checkpoint: Checkpoint, size: tuple[int, int]) -> dict[str, Any]:
    """Steps are known by their settings, as dill saves their classes as nameless code."""
    rule: dict[str, Any] = {
        "resize": "cover" if size[0] == size[1] else "stretch",
        "library": "pillow",
        "mean": [0] * 3,
        "std": [255] * 3,
    }
    stored = checkpoint.attributes.get("transforms")
    resized: Any = size  # None while it depends on the image
    for step in stored.state["transforms"] if isinstance(stored, Pickled) else ():
        kind, state = step.name.rpartition(".")[2], step.state or {}
        if kind == "Normalize":
            rule |= {
                key: (np.broadcast_to(state[key], 3) * 255.0).tolist() for key in ("mean", "std")
            }
        elif kind == "Resize":
            rule["interpolation"] = state["interpolation"].arguments[0]
            sides = tuple(np.ravel(state["size"]).tolist())
            rule["resize"], resized = ("cover", None) if len(sides) == 1 else ("stretch", sides)
            if min(sides) > min(size):  # ultralytics once had crop_fraction
                rule["crop_fraction"] = min(size) / (min(sides) + 0.5)
            if resized not in (None, size) and not sides[0] == sides[1] > size[0] == size[1]:
                raise _unknown(checkpoint, f"a resize to {sides} and the imgsz {size}")
        elif kind == "CenterCrop" and "size" in state:
            resized = tuple(state["size"])
        elif state.keys() == {"h", "w"}:  # ultralytics' own crop, which it had until 2024
            rule |= {"resize": "crop-first", "library": "opencv", "placement": "center-down"}
        elif kind not in ("CenterCrop", "ToTensor") and state.keys() != {"half"}:
            raise _unknown(checkpoint, f"the transform {step.name}")
    if resized != size:
        raise _unknown(checkpoint, f"transforms that do not end at its imgsz {size}")
    return rule


def _unknown(checkpoint: Checkpoint, what: str) -> RequestError:
    return RequestError(
        f"{checkpoint.path} is a classifier with {what}, which graphport cannot reproduce.",
        "Export it to ONNX with ultralytics, and convert that file with --preprocess.",
    )


class _Network(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = steps.with_head(model, export=False)

    def forward(self, images: Tensor) -> Any:
        return self.model(images)[1]


@reference_mode()
def _trace(model: Any, rule: Preprocess, image: steps.Image, canvas: Canvas) -> ClassifierTrace:
    pixels = np.ascontiguousarray(image[..., ::-1])
    statistics = (tuple(value / 255 for value in each) for each in (rule.mean, rule.std))
    transform = augment.classify_transforms(canvas.size, *statistics, rule.interpolation.upper())
    resize, *_, normalise = transform.transforms
    if rule.resize == "crop-first":
        tensor = normalise(augment.ToTensor()(augment.CenterCrop(canvas.size)(pixels)))[None]
    else:
        sides = canvas.size if rule.resize == "stretch" else resize.size
        resize.size = np.floor(np.divide(sides, rule.crop_fraction)).astype(int).tolist()
        tensor = transform(Image.fromarray(pixels))[None]
    scores, logits = steps.with_head(model, export=False)(tensor)
    return ClassifierTrace(tensor.numpy(), logits.numpy(), scores.numpy())
