"""The transform inside a detector: as a description, and as the reference for that."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torchvision.models.detection.image_list import ImageList

from graphport_torch import altered
from graphport_vision import Canvas, Detections, Masks, Preprocess, SizeRule, Varying

Image = NDArray[np.uint8]


def input_keys(transform: Any) -> dict[str, Any]:
    """The keys of a ``Detector`` that say what it takes."""
    mean, std = (
        [round(255 * n, 9) for n in each] for each in (transform.image_mean, transform.image_std)
    )
    rule = {"floats": True, "color_order": "RGB", "mean": mean, "std": std}
    if transform.fixed_size:
        rule |= {"size": transform.fixed_size[::-1], "resize": "stretch"}
        return {"preprocess": Preprocess.model_validate(rule), "size_rule": SizeRule(fixed=True)}
    short, long, step = transform.min_size[-1], transform.max_size, transform.size_divisible
    rule |= {
        "size": [-(-side // step) * step for side in (short, long)],
        "varying": Varying(limits=(long, short), multiple=step, rounding="down"),
        "resize": "fit-down",
        "pad_value": mean,
    }
    return {
        "preprocess": Preprocess.model_validate(rule),
        "size_rule": SizeRule(smallest=2 * step, multiple=step),
        "image_sizes": True,
    }


@dataclass(frozen=True)
class Prepared:
    transform: Any
    images: Any
    original_size: tuple[int, ...]

    @classmethod
    def of(cls, transform: Any, image: Image, canvas: Canvas) -> Prepared:
        pixels = torch.from_numpy(image[..., ::-1].transpose(2, 0, 1).copy()) / 255
        height, width = image.shape[:2]
        fitted = transform
        if not (canvas.own or transform.fixed_size):
            zoom = min(canvas.size[0] / height, canvas.size[1] / width)
            fitted = altered(transform, fixed_size=[max(int(n * zoom), 1) for n in (width, height)])
        made, _ = fitted([pixels])
        ((rows, columns),) = made.image_sizes
        colour = torch.tensor(canvas.pad_value)[:, None, None] / 255
        tensor = transform.normalize(colour).repeat(1, 1, *canvas.size)
        tensor[..., :rows, :columns] = made.tensors[..., :rows, :columns]
        return cls(transform, ImageList(tensor, made.image_sizes), (height, width))

    def detections(
        self, found: dict[str, Tensor], mask_of: Callable[[Tensor, Tensor], Tensor] | None = None
    ) -> Detections:
        """In the image's pixels, by torchvision's own last step."""
        boxes, labels = found["boxes"].float(), found["labels"]

        def finished(**given: Tensor) -> Any:
            sizes = self.images.image_sizes, [self.original_size]
            return self.transform.postprocess([given], *sizes)[0]

        def mask(box: Tensor, label: Tensor) -> Any:
            assert mask_of
            return finished(boxes=box, masks=mask_of(box, label))["masks"][0, 0].numpy() > 0.5

        masks = [partial(mask, *row) for row in zip(boxes[:, None], labels[:, None], strict=True)]
        return Detections(
            finished(boxes=boxes)["boxes"].numpy(),
            found["scores"].float().numpy(),
            labels.int().numpy(),
            masks=Masks(masks) if mask_of else None,
        )
