"""Instance masks on the host: from a coarse map to the original's pixels, drawn and compared."""

from __future__ import annotations

from functools import partial

import cv2
import numpy as np
from PIL import Image

from graphport.plugin import Tensors
from graphport_vision._detection.description import MaskDecoding
from graphport_vision._detection.result import Masks
from graphport_vision._host_ops import HostOps
from graphport_vision._image_model import Array

# A mask has as many pixels as the image, so only those of the best detections are compared.
_COMPARED = 5
# Rounding moves pixels whose probability is at the threshold.
_DIFFERING_SHARE, _DIFFERING_PIXELS = 2e-3, 2
_SAME_BOX, _SAME_SCORE = 0.05, 1e-4
# A box's edge this near to a pixel may cut off a whole line on one side alone.
_AT_A_PIXEL = 5e-3
_TINT = 0.45


def coarse_masks(coefficients: Array, prototypes: Array) -> Array:
    """Probabilities [N, H, W] from coefficients [N, C] and prototypes [C, H, W]."""
    return HostOps().sigmoid(np.tensordot(coefficients, prototypes, 1))


def full_masks(coarse: Array, boxes: Array, sample: Tensors, rule: MaskDecoding) -> Masks:
    """``boxes`` are in the input's pixels."""
    height, width = sample["pixels"].shape[:2]
    left, top, right, bottom = sample["content"].tolist()
    original_size = sample["original_size"].tolist()

    def make(index: int) -> Array:
        x1, y1, x2, y2 = np.ceil(boxes[index]).clip(0, max(height, width)).astype(int)
        inside = np.zeros((height, width), np.float32)
        inside[y1:y2, x1:x2] = cv2.resize(coarse[index], (width, height))[y1:y2, x1:x2]
        resized = cv2.resize(inside[top:bottom, left:right], original_size[::-1])
        return np.asarray(resized > rule.threshold)

    return Masks([partial(make, index) for index in range(len(coarse))])


def best_masks(masks: Masks, sample: Tensors) -> Array:
    """Those that are compared, as one array."""
    best = [masks[index] for index in range(min(len(masks), _COMPARED))]
    return np.array(best, bool).reshape(len(best), *sample["original_size"].tolist())


def compare_masks(expected: Tensors, actual: Tensors, sample: Tensors) -> str | None:
    """The first fault among the masks of detections that both sides have."""
    count = len(actual["masks"])
    for index, mask in enumerate(expected["masks"]):
        box = expected["boxes"][index].reshape(2, 2)
        gaps = np.abs((actual["boxes"][:count].reshape(-1, 2, 2) - box) * sample["scale"])
        twins = np.flatnonzero(
            (gaps.max(axis=(1, 2), initial=0) <= _SAME_BOX)
            & (np.abs(actual["scores"][:count] - expected["scores"][index]) <= _SAME_SCORE)
            & (actual["labels"][:count] == expected["labels"][index])
        )
        if not twins.size:
            continue
        compared = _away_from_unsure_edges(box, mask.shape, sample)
        differing = min(np.count_nonzero((actual["masks"][t] != mask) & compared) for t in twins)
        if differing > _DIFFERING_PIXELS + _DIFFERING_SHARE * np.count_nonzero(mask):
            return (
                f"the mask of detection {index + 1}, of {np.count_nonzero(mask)} pixels, "
                f"differs in {differing}"
            )
    return None


def tint(picture: Image.Image, mask: Array, colour: tuple[int, int, int]) -> None:
    picture.paste(colour, mask=Image.fromarray(mask * np.uint8(255 * _TINT)))


def _away_from_unsure_edges(box: Array, size: tuple[int, ...], sample: Tensors) -> Array:
    sure = []
    for axis, length in enumerate(reversed(size)):
        scale, offset = sample["scale"][axis], sample["offset"][axis]
        edges = box[:, axis] * scale + offset
        edges = edges[np.abs(edges - edges.round()) <= _AT_A_PIXEL]
        places = (np.arange(length) + 0.5) * scale + offset
        sure.append((np.abs(places[:, None] - edges) > 2).all(axis=1))
    return np.asarray(sure[1][:, None] & sure[0])
