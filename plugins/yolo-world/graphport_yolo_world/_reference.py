"""Prediction in PyTorch by upstream's evaluation rules, with the network as it is trained.

It is what verification compares with, so it shares no code with the vision plugin's
pre-processing, decoding, NMS or masks, and reads the config instead of the stored description.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import interpolate

from graphport_torch import reference_mode
from graphport_vision import Canvas, Detections, DetectorTrace, Masks, Selection
from graphport_yolo_world._architecture import STRIDES
from graphport_yolo_world._clip import Clip
from graphport_yolo_world._config import Settings
from graphport_yolo_world._network import YoloWorld


@dataclass(frozen=True)
class _Placement:
    """Where an image lies in the input. Sizes are height and width."""

    original: tuple[int, ...]
    resized: tuple[int, ...]
    corner: tuple[int, ...]
    canvas: tuple[int, int]

    @property
    def window(self) -> tuple[slice, ...]:
        return tuple(slice(at, at + n) for at, n in zip(self.corner, self.resized, strict=True))


@dataclass(frozen=True, kw_only=True)
class Reference:
    network: YoloWorld
    settings: Settings
    #: Of the network's outputs.
    names: Sequence[str]
    texts: Tensor | None
    padding: bool
    clip: Clip | None

    def encode(self, texts: Sequence[str]) -> NDArray[np.float32]:
        assert self.clip
        return self.clip.encode(texts)

    @reference_mode()
    def __call__(
        self, image: NDArray[np.uint8], canvas: Canvas, features: NDArray[np.float32] | None = None
    ) -> DetectorTrace:
        tensor, placement = self._letterbox(image, canvas.size)
        maps = self.network(
            tensor, self.texts if features is None else torch.tensor(features)[None]
        )
        decoded = self._decode(maps)
        return DetectorTrace(
            input=tensor.numpy(),
            maps={name: each.numpy() for name, each in zip(self.names, maps, strict=True)},
            decoded={name: each[None].numpy() for name, each in decoded.items()},
            select=partial(self._finish, decoded, maps[-1][0], placement),
        )

    def _letterbox(
        self, image: NDArray[np.uint8], size: tuple[int, int]
    ) -> tuple[Tensor, _Placement]:
        original = image.shape[:2]
        ratio = min(size[0] / original[0], size[1] / original[1])
        resized = tuple(max(1, int(side * ratio)) for side in original)
        corner = tuple((room - side) // 2 for room, side in zip(size, resized, strict=True))
        placement = _Placement(original, resized, corner, size)
        method = cv2.INTER_AREA if ratio < 1 else cv2.INTER_LINEAR
        padded = np.full((*size, 3), self.settings.letterbox.pad.pad_val, np.float32)
        padded[placement.window] = cv2.resize(image, resized[::-1], interpolation=method)
        rule, pixels = self.settings.normalisation, torch.from_numpy(padded)
        pixels = pixels.flip(2) if rule.bgr_to_rgb else pixels
        pixels = (pixels - torch.tensor(rule.mean)) / torch.tensor(rule.std)
        return pixels.permute(2, 0, 1)[None].contiguous(), placement

    def _decode(self, maps: Sequence[Tensor]) -> dict[str, Tensor]:
        per_level = 3 if self.network.architecture.masks else 2
        parts: dict[str, list[Tensor]] = {}
        for level, stride in enumerate(STRIDES):
            logits, bins, *coefficients = (
                each[0] for each in maps[level * per_level :][:per_level]
            )
            shares = bins.unflatten(0, (4, -1)).softmax(1)
            left, top, right, bottom = (shares * torch.arange(shares.shape[1])[:, None, None]).sum(
                1
            )
            y = torch.arange(logits.shape[1])[:, None] + 0.5
            x = torch.arange(logits.shape[2]) + 0.5
            found = {
                "boxes": torch.stack([x - left, y - top, x + right, y + bottom]) * stride,
                "scores": logits.sigmoid(),
            }
            if coefficients:
                found["mask_coefficients"] = coefficients[0]
            for name, planes in found.items():
                parts.setdefault(name, []).append(planes.flatten(1).T)
        return {name: torch.cat(levels) for name, levels in parts.items()}

    def _finish(
        self, decoded: dict[str, Tensor], prototypes: Tensor, at: _Placement, rule: Selection
    ) -> Detections:
        rows, labels = self._suppress(decoded["boxes"], decoded["scores"], rule)
        boxes = decoded["boxes"][rows]
        corner, resized, original = (
            torch.tensor(pair[::-1] * 2) for pair in (at.corner, at.resized, at.original)
        )
        masks = None
        if "mask_coefficients" in decoded:
            each = zip(decoded["mask_coefficients"][rows], boxes, strict=True)
            masks = Masks([partial(self._mask, *pair, prototypes, at) for pair in each])
        return Detections(
            boxes=((boxes - corner) * original / resized).clamp(min=0).minimum(original).numpy(),
            scores=decoded["scores"][rows, labels].numpy(),
            labels=labels.int().numpy(),
            masks=masks,
        )

    def _suppress(self, boxes: Tensor, scores: Tensor, rule: Selection) -> tuple[Tensor, Tensor]:
        """Go down the candidates, and keep each that no kept box of its class overlaps."""
        test = self.settings.test
        scores = scores[:, :-1] if self.padding else scores
        passing = scores > rule.score_threshold
        if not test.multi_label:
            passing &= scores == scores.amax(1, keepdim=True)
        rows, labels = passing.nonzero().T
        order = scores[rows, labels].argsort(descending=True, stable=True)
        order = order[: test.nms_pre] if test.nms_pre > 0 else order
        rows, labels = rows[order], labels[order]

        corners, classes = boxes[rows].numpy(), labels.numpy()
        areas = (corners[:, 2:] - corners[:, :2]).prod(1)
        kept: list[int] = []
        for index, box in enumerate(corners):
            if len(kept) == rule.max_detections:
                break
            rivals = np.array(kept, int)[classes[kept] == classes[index]]
            sides = np.minimum(box[2:], corners[rivals, 2:]) - np.maximum(
                box[:2], corners[rivals, :2]
            )
            shared = sides.clip(min=0).prod(1)
            if not np.any(shared / (areas[index] + areas[rivals] - shared) > rule.iou_threshold):
                kept.append(index)
        return rows[kept], labels[kept]

    def _mask(self, coefficients: Tensor, box: Tensor, prototypes: Tensor, at: _Placement) -> Any:
        def resized(plane: Tensor, size: Sequence[int]) -> Tensor:
            result: Tensor = interpolate(plane[None, None], tuple(size), mode="bilinear")[0, 0]
            return result

        plane = resized((coefficients[:, None, None] * prototypes).sum(0).sigmoid(), at.canvas)
        y, x = torch.arange(at.canvas[0])[:, None], torch.arange(at.canvas[1])
        plane = plane * ((x >= box[0]) & (x < box[2]) & (y >= box[1]) & (y < box[3]))
        return (resized(plane[at.window], at.original) > self.settings.test.mask_thr_binary).numpy()
