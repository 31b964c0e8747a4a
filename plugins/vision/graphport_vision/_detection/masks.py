"""Instance masks on the host: from a coarse map to the original's pixels, drawn and compared."""

from __future__ import annotations

import math
from functools import partial

import cv2
import numpy as np
from PIL import Image

from graphport.plugin import Tensors
from graphport_vision._description import Array
from graphport_vision._detection.description import MaskDecoding, Masks
from graphport_vision._host_ops import HostOps
from graphport_vision._preprocess import to_original

# A mask has as many pixels as the image, so only those of the best detections are compared.
_COMPARED = 5
# Rounding moves pixels whose probability is at the threshold.
_DIFFERING_SHARE, _DIFFERING_PIXELS = 2e-3, 2
_SAME_BOX, _SAME_SCORE = 0.05, 1e-4
# A box's edge this near to a pixel may cut off a whole line on one side alone.
_AT_A_PIXEL = 5e-3
_TINT = 0.45
#: By how much "aligned" masks are enlarged before their sigmoid, and after it.
ALIGNED_FACTORS = (2, 4)


def coarse_masks(coefficients: Array, prototypes: Array, rule: MaskDecoding) -> Array:
    """[N, H, W] from coefficients [N, C] and prototypes [channels, H, W]."""
    planes = prototypes.reshape(len(prototypes), -1)
    if rule.layers:
        for depth, (width, weights, biases) in enumerate(rule.layer_slices):
            matrices = coefficients[:, weights].reshape(-1, width, rule.layers[depth])
            planes = (
                matrices @ (planes.clip(0) if depth else planes) + coefficients[:, biases, None]
            )
    else:
        planes = coefficients @ planes
    logits = planes.reshape(-1, *prototypes.shape[1:])
    return logits if rule.as_logits else HostOps().sigmoid(logits)


def full_masks(coarse: Array, boxes: Array, sample: Tensors, rule: MaskDecoding) -> Masks:
    """``boxes`` are in the input's pixels."""
    make = {"box": _pasted, "box-pixels": _pasted_on_pixels}.get(rule.kind, _resized)
    return Masks([partial(make, *each, sample, rule) for each in zip(coarse, boxes, strict=True)])


def boxes_around(coarse: Array, sample: Tensors, rule: MaskDecoding) -> Array:
    """In the input's pixels. An empty mask has none that means anything."""
    inside, sides = coarse > rule.threshold, []
    for axis, length in ((1, sample["pixels"].shape[1]), (2, sample["pixels"].shape[0])):
        line = np.asarray(inside.any(axis))
        ends = np.stack([line.argmax(1), line.shape[1] - line[:, ::-1].argmax(1)], 1)
        sides.append(ends * (length / line.shape[1]))
    return np.stack(sides, 2).reshape(-1, 4)


def _pasted(coarse: Array, box: Array, sample: Tensors, rule: MaskDecoding) -> Array:
    def shares(low: float, high: float, pixels: int, cells: int) -> Array:
        """[pixels, cells]. Beyond the outermost cells the mask fades to 0."""
        places = (np.arange(pixels) + 0.5 - low) / max(high - low, 1e-9) * cells - 0.5
        return np.asarray((1 - np.abs(places[:, None] - np.arange(cells))).clip(0), np.float32)

    (x1, y1), (x2, y2) = to_original(box.reshape(2, 2), sample).tolist()
    height, width = sample["original_size"].tolist()
    rows, columns = shares(y1, y2, height, coarse.shape[0]), shares(x1, x2, width, coarse.shape[1])
    return np.asarray(rows @ coarse @ columns.T >= rule.threshold)


def _pasted_on_pixels(coarse: Array, box: Array, sample: Tensors, rule: MaskDecoding) -> Array:
    low, high = to_original(box.reshape(2, 2), sample)
    reach = (high - low) / 2 * (1 + 2 / len(coarse))
    start, end = (((low + high) / 2 + sign * reach).astype(int) for sign in (-1, 1))
    width, height = np.maximum(end - start + 1, 1).tolist()
    inside = cv2.resize(np.pad(coarse, 1), (width, height)) > rule.threshold
    (left, top), (x, y) = start.clip(0), (-start).clip(0)
    mask = np.zeros(sample["original_size"].tolist(), bool)
    place = mask[top : top + max(height - y, 0), left : left + max(width - x, 0)]
    place[:] = inside[y : y + place.shape[0], x : x + place.shape[1]]
    return mask


def _resized(coarse: Array, box: Array, sample: Tensors, rule: MaskDecoding) -> Array:
    size = sample["pixels"].shape[:2]
    left, top, right, bottom = sample["content"].tolist()
    height, width = sample["original_size"].tolist()
    mask = coarse if rule.full_size and coarse.shape == size else _at_input(coarse, size, rule)
    if rule.kind == "logits":
        sure = mask.astype(np.float64).clip(1e-30, 1 - 1e-9)
        # Its origin takes the width's scale for the height, and the other way round.
        rows, columns = (math.ceil(n * (1 / s)) for n, s in zip(size, sample["scale"], strict=True))
        logits = cv2.resize(np.log(sure / (1 - sure)), (columns, rows))[:height, :width]
        spare = ((0, height - logits.shape[0]), (0, width - logits.shape[1]))
        return np.pad(HostOps().sigmoid(logits) > rule.threshold, spare)
    if rule.kind == "cropped-logits":
        mask = (mask > rule.threshold).astype(np.float32)
    if rule.kind.startswith("cropped"):
        x1, y1, x2, y2 = np.ceil(box).clip(0, max(size)).astype(int)
        inside = np.zeros(size, np.float32)
        inside[y1:y2, x1:x2] = mask[y1:y2, x1:x2]
        mask = inside
    if rule.kind == "cropped-binary":  # its origin takes the padding to be even
        right, bottom = (size[::-1] - sample["offset"]).astype(int)
        binary = mask[top:bottom, left:right] > rule.threshold
        return np.asarray(cv2.resize(binary.astype(np.uint8), (width, height)) > 0)
    return np.asarray(cv2.resize(mask[top:bottom, left:right], (width, height)) > rule.threshold)


def _at_input(coarse: Array, size: tuple[int, ...], rule: MaskDecoding) -> Array:
    if rule.kind == "aligned":
        first, second = ALIGNED_FACTORS
        return _aligned(HostOps().sigmoid(_aligned(coarse, first)), second)[: size[0], : size[1]]
    resized = cv2.resize(coarse, size[::-1])
    return HostOps().sigmoid(resized) if rule.as_logits else resized


def _aligned(plane: Array, factor: int) -> Array:
    for _ in range(2):  # the rows, and then the columns
        places = ((np.arange(len(plane) * factor) - factor // 2) / factor).clip(0, len(plane) - 1)
        before, share = places.astype(np.intp), (places % 1).astype(np.float32)[:, None]
        after = np.minimum(before + 1, len(plane) - 1)
        plane = (plane[before] * (1 - share) + plane[after] * share).T
    return plane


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
        matches = np.flatnonzero(
            (gaps.max(axis=(1, 2), initial=0) <= _SAME_BOX)
            & (np.abs(actual["scores"][:count] - expected["scores"][index]) <= _SAME_SCORE)
            & (actual["labels"][:count] == expected["labels"][index])
        )
        if not matches.size:
            continue
        compared = _away_from_unsure_edges(box, mask.shape, sample)
        differing = min(np.count_nonzero((actual["masks"][t] != mask) & compared) for t in matches)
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
