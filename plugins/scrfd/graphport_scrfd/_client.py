"""The insightface client's rules before and after the network, for both references.

Verification compares with these, so they share no code with the vision plugin's.
"""

from __future__ import annotations

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from graphport.plugin import Tensors
from graphport_scrfd._description import Normalisation
from graphport_vision import Detections, Selection


def prepare(
    image: NDArray[np.uint8], size: tuple[int, int], rule: Normalisation
) -> tuple[NDArray[np.float32], float]:
    """The network's input, and the factor by which the image was resized."""
    height, width = size
    tallness = image.shape[0] / image.shape[1]
    if tallness > height / width:
        width = max(1, int(height / tallness))
    else:
        height = max(1, int(width * tallness))
    canvas = np.zeros((3, *size), np.float32)
    canvas[:, :height, :width] = cv2.resize(image, (width, height)).transpose(2, 0, 1)
    planes = canvas[::-1] if rule.to_rgb else canvas
    mean, std = (np.array(values, np.float32).reshape(3, 1, 1) for values in (rule.mean, rule.std))
    return np.ascontiguousarray((planes - mean) / std)[None], height / image.shape[0]


def select(decoded: Tensors, scale: float, rule: Selection) -> Detections:
    """Take the best box, strike out what it overlaps in its class, and repeat."""
    x1, y1, x2, y2 = decoded["boxes"].T
    areas = (x2 - x1 + 1) * (y2 - y1 + 1)
    open_scores = decoded["scores"].copy()
    open_scores[open_scores < rule.score_threshold] = -np.inf
    rows: list[int] = []
    labels: list[int] = []
    while len(rows) < rule.max_detections and open_scores.max() > -np.inf:
        row, label = divmod(int(open_scores.argmax()), open_scores.shape[1])
        rows.append(row)
        labels.append(label)
        wide = np.maximum(np.minimum(x2, x2[row]) - np.maximum(x1, x1[row]) + 1, 0)
        tall = np.maximum(np.minimum(y2, y2[row]) - np.maximum(y1, y1[row]) + 1, 0)
        shared = wide * tall
        with np.errstate(divide="ignore", invalid="ignore"):  # boxes can be inside out
            overlaps = shared / (areas + areas[row] - shared)
        open_scores[overlaps > rule.iou_threshold, label] = -np.inf
        open_scores[row, label] = -np.inf

    def in_original(name: str) -> Any:
        return decoded[name][rows] / scale if name in decoded else None

    return Detections(
        boxes=in_original("boxes"),
        scores=decoded["scores"][rows, labels],
        labels=np.array(labels, np.int32),
        keypoints=in_original("keypoints"),
    )
