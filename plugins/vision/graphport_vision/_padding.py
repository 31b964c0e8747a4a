"""``--pad-to-stride``: the sizes that the graph takes, and the one that an image gets."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TypeVar

from graphport.plugin import Capabilities, Extent, Request, RequestError
from graphport_onnx.inputs import Size, SizeOptions
from graphport_vision._image_model import ImageModel
from graphport_vision._sizes import check_size

Described = TypeVar("Described", bound=ImageModel)

# Finer steps would give a runtime many more shapes to prepare for.
_STRIDE = 32
_NARROWEST = 0.25


def with_padding(
    model: Described, request: Request, capabilities: Capabilities, *, to_stride: bool
) -> tuple[Described, Request]:
    """The model with its sizes settled, and the request without the size that went into them."""
    asked, rule = request.read(SizeOptions).size, model.size_rule
    full = asked or Size.parse(model.preprocess.size)
    if not to_stride:
        return model.model_copy(update={"pad_to_stride": False, "size": full}), request
    if obstacle := _obstacle(model, full, capabilities):
        way = "Give --no-pad-to-stride." if model.pad_to_stride else "Leave it out."
        raise RequestError(f"--pad-to-stride cannot be had: {obstacle}.", way)
    check_size(full, model.preprocess.size, rule)
    sides = full.height.low, full.width.low
    shortest = (_rounded(max(side * _NARROWEST, rule.smallest), model) for side in sides)
    changes = {
        "pad_to_stride": True,
        "size": Size(*(Extent(min(a, b), b) for a, b in zip(shortest, sides, strict=True))),
        "preprocess": model.preprocess.model_copy(update={"size": sides, "varying": None}),
    }
    given = {name: value for name, value in request.given.items() if name != "size"}
    return model.model_copy(update=changes), replace(request, given=given)


def padded_size(model: ImageModel, image: tuple[int, ...]) -> tuple[int, int]:
    assert model.size
    full = model.preprocess.size
    scale = min(full[0] / image[0], full[1] / image[1])
    height, width = (_rounded(round(side * scale, 6), model) for side in image[:2])
    return model.size.height.clamp(height), model.size.width.clamp(width)


def _rounded(length: float, model: ImageModel) -> int:
    step = math.lcm(_STRIDE, model.size_rule.multiple)
    return math.ceil(length / step) * step


def _obstacle(model: ImageModel, full: Size, capabilities: Capabilities) -> str | None:
    preprocess, rule = model.preprocess, model.size_rule
    if not capabilities.dynamic_shapes:
        return "the backend takes fixed shapes only"
    if rule.fixed or rule.one_size:
        return "this model takes one size"
    if not preprocess.resize.startswith("fit") or preprocess.crop_fraction != 1:
        return "this model's images are not padded"
    if preprocess.varying and full == Size.parse(preprocess.size):
        return "this model's input follows the image already"
    return None if full.fixed else "it needs one --size to scale the images for"
