"""Prediction in PyTorch by the insightface client's rules.

It is what verification compares with, so it shares no code with the vision plugin's
pre-processing, decoding or NMS, and reads the config instead of the stored description.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from graphport_scrfd._architecture import Head
from graphport_scrfd._client import prepare, select
from graphport_scrfd._description import KEYPOINTS, Normalisation
from graphport_scrfd._network import Scrfd
from graphport_torch import reference_mode
from graphport_vision import Canvas, DetectorTrace


class Reference:
    def __init__(
        self,
        network: Scrfd,
        head: Head,
        names: Sequence[str],
        normalisation: Normalisation,
        fed: Normalisation,
    ) -> None:
        """``fed`` is how the graph's input is normalised, which need not be as in training."""
        self._fed = fed
        self._network = network
        self._head = head
        self._names = names
        self._normalisation = normalisation

    @reference_mode()
    def __call__(self, image: NDArray[np.uint8], canvas: Canvas) -> DetectorTrace:
        tensor, scale = prepare(image, canvas.size, self._normalisation)
        maps = self._network(torch.from_numpy(tensor))
        decoded = {name: each.numpy() for name, each in self._decode(maps).items()}
        return DetectorTrace(
            input=prepare(image, canvas.size, self._fed)[0],
            maps={name: each.numpy() for name, each in zip(self._names, maps, strict=True)},
            decoded={name: each[None] for name, each in decoded.items()},
            select=partial(select, decoded, scale),
        )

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
