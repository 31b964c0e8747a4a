"""Keypoints and masks, which AP does not see: those of the same objects on both sides."""

from __future__ import annotations

import numpy as np

from graphport.plugin import Tensors
from graphport_vision._budget.average_precision import overlaps
from graphport_vision._names import MASKS

_SAME_OBJECT = 0.7
#: A keypoint's mean shift as a share of its box's longer side, and a mask's 1 - IoU.
_LIMITS = {"keypoints": 0.05, MASKS: 0.25}


def compare_extras(expected: Tensors, actual: Tensors) -> dict[str, tuple[float, float, float]]:
    found = {}
    for name in _LIMITS.keys() & expected.keys():
        # Only the best detections' masks are kept.
        ours, theirs = len(expected[name]), len(actual[name])
        alike = overlaps(expected["boxes"][:ours], actual["boxes"][:theirs])
        alike *= expected["labels"][:ours, None] == actual["labels"][:theirs]
        rows = np.flatnonzero(alike.max(1, initial=0) >= _SAME_OBJECT)
        if not rows.size:
            found[name] = np.nan, _LIMITS[name], 0.0
            continue
        wanted, given = expected[name][rows], actual[name][alike[rows].argmax(1)]
        if name == MASKS:
            gaps = (wanted ^ given).sum((1, 2)) / np.maximum((wanted | given).sum((1, 2)), 1)
        else:
            sides = expected["boxes"][rows, 2:] - expected["boxes"][rows, :2]
            gaps = np.linalg.norm(given - wanted, axis=2).mean(1) / np.maximum(sides.max(1), 1)
        weights = expected["scores"][rows].astype(np.float64) ** 2 + 1e-12
        found[name] = float(np.average(gaps, weights=weights)), _LIMITS[name], float(weights.max())
    return found
