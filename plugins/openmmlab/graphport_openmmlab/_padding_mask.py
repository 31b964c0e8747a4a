"""Models that must know which cells of a feature map lie on the input's padding."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from graphport.plugin import RequestError
from graphport_openmmlab._options import ResizeOptions
from graphport_openmmlab._parts import Built
from graphport_openmmlab._pipeline.steps import image_steps, kind_of
from graphport_torch.tensors import positions


def masks_padding(built: Built) -> bool:
    """Whether the network gets the input "image_sizes"."""
    rule = built.pipeline.preprocess
    asked = built.request.read(ResizeOptions)
    if rule.placement != "top-left" and (asked.mask_padding or not asked.letterbox):
        raise RequestError(
            "This model masks padding below and to the right, and its pipeline pads all around.",
            "Give the model's own test pipeline.",
        )
    # After a Pad step, mmdet too takes the padding for part of the image.
    padded = any(kind_of(step) == "Pad" for step in image_steps(built.config))
    return asked.mask_padding and not padded and rule.resize != "stretch"


@dataclass(frozen=True)
class PaddedInput:
    images: Tensor
    #: [B, 2]: each image's height and width. None: all of the input counts as the image.
    sizes: Tensor | None

    def mask(self, features: Tensor) -> Tensor:
        """bool [B, h, w], as nearest-neighbour resizing of the input's own mask would give it.

        The first cell is never padding.
        """
        sizes = self.sizes
        if sizes is None:
            return torch.zeros_like(features[:, 0]) > 0

        def beyond(axis: int) -> Tensor:
            # The same float32 steps as torch takes, since a cell can lie right at the edge.
            whole, cells = (torch.ones(()) * each.shape[axis] for each in (self.images, features))
            places = (positions(features, axis).float() * (whole / cells)).floor()
            return places >= sizes[:, axis - 2, None].float().clamp(1)

        return beyond(2)[:, :, None] | beyond(3)[:, None, :]
