"""Prediction in PyTorch by the insightface client's rules.

It is what verification compares with, so it shares no code with the vision plugin's
pre-processing, decoding or NMS, and reads the config instead of the stored description.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from graphport_scrfd._architecture import Head
from graphport_scrfd._network import KEYPOINTS, Scrfd
from graphport_scrfd._normalisation import Normalisation
from graphport_torch import reference_mode
from graphport_vision import Canvas, Detections, DetectorTrace, Selection


class Reference:
    def __init__(
        self, network: Scrfd, head: Head, names: Sequence[str], normalisation: Normalisation
    ) -> None:
        self._network = network
        self._head = head
        self._names = names
        self._normalisation = normalisation

    @reference_mode()
    def __call__(self, image: NDArray[np.uint8], canvas: Canvas) -> DetectorTrace:
        tensor, scale = self._prepare(image, canvas.size)
        maps = self._network(tensor)
        decoded = self._decode(maps)
        return DetectorTrace(
            input=tensor.numpy(),
            maps={name: each.numpy() for name, each in zip(self._names, maps, strict=True)},
            decoded={name: each[None].numpy() for name, each in decoded.items()},
            select=partial(_select, decoded, scale),
        )

    def _prepare(self, image: NDArray[np.uint8], size: tuple[int, int]) -> tuple[Tensor, float]:
        height, width = size
        tallness = image.shape[0] / image.shape[1]
        if tallness > height / width:
            width = max(1, int(height / tallness))
        else:
            height = max(1, int(width * tallness))
        canvas = torch.zeros(3, *size)
        canvas[:, :height, :width] = torch.from_numpy(cv2.resize(image, (width, height))).permute(
            2, 0, 1
        )
        rule = self._normalisation
        canvas = canvas.flip(0) if rule.to_rgb else canvas
        mean, std = (torch.tensor(values).view(3, 1, 1) for values in (rule.mean, rule.std))
        return ((canvas - mean) / std)[None], height / image.shape[0]

    def _decode(self, maps: Sequence[Tensor]) -> dict[str, Tensor]:
        head = self._head
        strides, anchors = head.anchor_generator.strides, head.anchor_generator.per_cell
        per_level = len(maps) // len(strides)
        parts: dict[str, list[Tensor]] = {}
        for level, stride in enumerate(strides):
            # Each as [height, width, anchor, value].
            logits, sides, *offsets = (
                each[0].permute(1, 2, 0).unflatten(2, (anchors, -1))
                for each in maps[level * per_level : (level + 1) * per_level]
            )
            y = torch.arange(logits.shape[0]).view(-1, 1, 1) * stride
            x = torch.arange(logits.shape[1]).view(1, -1, 1) * stride
            if head.bins > 1:
                sides = (sides.unflatten(3, (4, -1)).softmax(4) * torch.arange(head.bins)).sum(4)
            left, top, right, bottom = (sides * stride).unbind(3)
            found = {
                "boxes": torch.stack([x - left, y - top, x + right, y + bottom], 3),
                "scores": logits.sigmoid() if head.sigmoid else logits.softmax(3)[..., :-1],
            }
            if offsets:
                dx, dy = (offsets[0] * stride).unflatten(3, (KEYPOINTS, 2)).unbind(4)
                found["keypoints"] = torch.stack([x[..., None] + dx, y[..., None] + dy], 4)
            for name, values in found.items():
                parts.setdefault(name, []).append(values.flatten(0, 2))
        return {name: torch.cat(levels) for name, levels in parts.items()}


def _select(decoded: dict[str, Tensor], scale: float, rule: Selection) -> Detections:
    """Take the best box, strike out what it overlaps in its class, and repeat."""
    x1, y1, x2, y2 = decoded["boxes"].unbind(1)
    areas = (x2 - x1 + 1) * (y2 - y1 + 1)
    open_scores = decoded["scores"].clone()
    open_scores[open_scores < rule.score_threshold] = -torch.inf
    rows: list[int] = []
    labels: list[int] = []
    while len(rows) < rule.max_detections and open_scores.max() > -torch.inf:
        row, label = divmod(int(open_scores.argmax()), open_scores.shape[1])
        rows.append(row)
        labels.append(label)
        wide = (x2.clamp(max=x2[row]) - x1.clamp(min=x1[row]) + 1).clamp(min=0)
        tall = (y2.clamp(max=y2[row]) - y1.clamp(min=y1[row]) + 1).clamp(min=0)
        shared = wide * tall
        open_scores[shared / (areas + areas[row] - shared) > rule.iou_threshold, label] = -torch.inf
        open_scores[row, label] = -torch.inf

    def in_original(name: str) -> Any:
        return (decoded[name][rows] / scale).numpy() if name in decoded else None

    return Detections(
        boxes=in_original("boxes"),
        scores=decoded["scores"][rows, labels].numpy(),
        labels=np.array(labels, np.int32),
        keypoints=in_original("keypoints"),
    )
