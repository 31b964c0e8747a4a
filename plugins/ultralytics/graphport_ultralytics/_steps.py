"""ultralytics' own steps before and after a detector's network, which are the reference."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from ultralytics.data.augment import LetterBox
from ultralytics.utils import nms, ops

from graphport_torch import altered
from graphport_vision import Canvas, Detections, Masks, Preprocess, Selection

Image = NDArray[np.uint8]
SCORE_THRESHOLD, MOST_DETECTIONS = 0.25, 300
_FIRST_CANDIDATES = 500


def letterbox(size: tuple[int, int], channels: int, stretch: bool = False) -> Preprocess:
    return Preprocess(
        size=size,
        resize="stretch" if stretch else "fit-scaled",
        placement="center",
        color_order="RGB" if channels == 3 else "grey",
        pad_value=(114, 114, 114),
        mean=(0, 0, 0),
        std=(255, 255, 255),
    )


def prepare(image: Image, canvas: Canvas, rule: Preprocess) -> Tensor:
    pixels = image if rule.channels == 3 else cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)[..., None]
    boxed = LetterBox(canvas.size, scale_fill=rule.resize == "stretch")(image=pixels)
    return torch.from_numpy(boxed[..., ::-1].transpose(2, 0, 1).copy())[None].float() / 255


def with_head(network: Any, **methods: Any) -> Any:
    """A view of the network, whose head has other methods."""
    *body, head = network.model
    layers = nn.Sequential(*body, altered(head, **methods)).eval()
    return altered(network, _modules={"model": layers})


def suppress(prediction: Tensor, classes: int, rule: Selection, rotated: bool = False) -> Tensor:
    """A row for each detection, from [1, 4 + classes + extras, candidates].

    NMS never looks down the list, and takes long. So it gets more candidates until it has enough.
    """
    order = prediction[0, 4 : 4 + classes].amax(0).argsort(descending=True, stable=True)
    count = _FIRST_CANDIDATES
    while True:
        # It keeps classes apart by moving their boxes far away, where float32 is too coarse.
        candidates = prediction[..., order[:count]].double()
        (rows,) = nms.non_max_suppression(
            # It takes six candidates for finished detections.
            torch.cat([candidates, candidates[..., :1] * 0], 2) if len(order) == 6 else candidates,
            max(rule.score_threshold, 0),
            rule.iou_threshold,
            agnostic=rule.across_classes,
            max_det=rule.max_detections,
            nc=classes,
            rotated=rotated,
        )
        rest_fails = candidates[0, 4 : 4 + classes, -1].max() <= rule.score_threshold
        if len(rows) == rule.max_detections or count >= len(order) or rest_fails:
            found: Tensor = rows.float()
            return found
        count *= 4


@dataclass(frozen=True)
class Frame:
    """Takes rows of a box, a score, a class and extras from the input's pixels to the image's."""

    input: tuple[int, int]
    image: tuple[int, ...]

    def detections(self, rows: Tensor, boxes: Tensor | None = None, **extras: Any) -> Detections:
        if boxes is None:
            boxes = ops.scale_boxes(self.input, rows[:, :4].clone(), self.image)
        return Detections(boxes.numpy(), rows[:, 4].numpy(), rows[:, 5].int().numpy(), **extras)

    def rotated(self, rows: Tensor) -> Detections:
        boxes = ops.scale_boxes(self.input, rows[:, :4].clone(), self.image, xywh=True)
        return self.detections(rows, torch.cat([boxes, rows[:, -1:]], 1))

    def poses(self, rows: Tensor, shape: tuple[int, int]) -> Detections:
        points = rows[:, 6:].reshape(-1, *shape).clone()
        moved = ops.scale_coords(self.input, points, self.image).numpy()
        scores = moved[..., 2] if shape[1] == 3 else None
        return self.detections(rows, keypoints=moved[..., :2], keypoint_scores=scores)

    def masked(self, rows: Tensor, prototypes: Tensor) -> Detections:
        def maker(row: Tensor) -> Callable[[], NDArray[Any]]:
            def make() -> NDArray[Any]:
                mask = ops.process_mask(
                    prototypes, row[:, 6:], row[:, :4], self.input, upsample=True
                )
                return np.asarray(ops.scale_masks(mask[None], self.image[:2])[0, 0] > 0.5)

            return make

        return self.detections(rows, masks=Masks([maker(row[None]) for row in rows]))
