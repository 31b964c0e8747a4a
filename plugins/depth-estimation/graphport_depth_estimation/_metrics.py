"""delta1 and AbsRel (Eigen, Puhrsch and Fergus), for ``eval`` and for the accuracy budget."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import NormalDist
from typing import Any

import numpy as np
from PIL import Image

from graphport.plugin import Request, RequestError, Tensors, brief
from graphport_depth_estimation._description import DEPTH, Depth, DepthOptions
from graphport_vision.tasks import ImageMeter, Predict, paired_images, relative_change

_FORMAT = "Give a folder with a 16-bit PNG for each image, of the same name. 0 means unknown."
_RATIO = 1.25
#: Without labels, the logarithms of the true depths lie this way around the FP32 model's. That
#: gives it a delta1 of 95.
_SCATTER = NormalDist(0, 0.114)
#: A ratio means little near 0, as for the sky. Values are raised to this share of the largest.
_FLOOR = 0.05
_KEPT_VALUES = 4096


def label_pairs(folder: Path, annotations: Path) -> dict[Path, Path]:
    return paired_images(folder, annotations, "depth map", _FORMAT, suffix=".png")


def score_depth(predict: Predict, pairs: Mapping[Path, Path], scale: float) -> dict[str, Any]:
    """Means over the images, in points."""
    scores = [
        _figures(predict(pixels), pairs[path], scale)
        for path, pixels in predict.each_image(list(pairs))
    ]
    delta1, error = (100 * np.mean(scores, axis=0)).tolist()
    return {"delta1": delta1, "AbsRel": error, "images": len(scores)}


def _figures(result: Depth, label: Path, scale: float) -> tuple[float, float]:
    truth = _read(label, result.depth.shape) / scale
    wanted, given = truth[truth > 0], np.nan_to_num(result.depth[truth > 0].astype(np.float64))
    if result.kind == "relative":  # its scale and shift are fitted, by least squares
        terms = np.stack([given, np.ones_like(given)], 1)
        fitted = terms @ np.linalg.lstsq(terms, 1 / wanted, rcond=None)[0]
        given = 1 / fitted.clip(1 / wanted.max())
    near = (given < wanted * _RATIO) & (wanted < given * _RATIO)
    return float(near.mean()), float(np.mean(np.abs(given - wanted) / wanted))


def _read(path: Path, shape: tuple[int, ...]) -> Any:
    try:
        with Image.open(path) as picture:
            values = np.asarray(picture)
    except (OSError, SyntaxError, ValueError) as error:
        raise RequestError(f"Cannot read {path}. {brief(error)}", _FORMAT) from error
    if values.shape != shape or values.dtype == np.uint8 or not values.any():
        raise RequestError(f"{path} is not a 16-bit depth map of {shape[0]}x{shape[1]}.", _FORMAT)
    return values


class DepthMeter(ImageMeter[Any]):
    """Measures what a depth estimator has lost, in delta1."""

    metric = "delta1"

    def __init__(self, adapter: Any, request: Request) -> None:
        super().__init__(adapter, request)
        self._scale = request.read(DepthOptions).depth_scale

    def read_labels(self, folder: Path, annotations: Path) -> Any:
        return label_pairs(folder, annotations)

    def guess(self, outputs: Tensors, feeds: Tensors, sample: Tensors | None) -> Any:
        return _some(self.read(outputs, feeds, sample).depth)

    def tally(self, truth: Any, result: Depth) -> float:
        if isinstance(truth, Path):
            return _figures(result, truth, self._scale)[0]
        floor = _FLOOR * max(float(truth.max()), 1e-12)
        errors = np.log(np.maximum(_some(result.depth), floor) / np.maximum(truth, floor))
        below = np.vectorize(_SCATTER.cdf)
        chances = below(errors + np.log(_RATIO)) - below(errors - np.log(_RATIO))
        return float(np.nan_to_num(chances).mean())

    def sensor(self, outputs: Tensors, feeds: Tensors) -> Callable[[Tensors], float]:
        return relative_change(outputs, (DEPTH,))

    def distance(self, expected: Tensors, actual: Tensors) -> float:
        wanted, given = expected[DEPTH], actual[DEPTH]
        if wanted.shape != given.shape:
            return 1
        return float(
            np.abs(wanted - given).sum() / (np.abs(wanted).sum() + np.abs(given).sum() + 1e-12)
        )


def _some(depth: Any) -> Any:
    return depth.ravel()[np.linspace(0, depth.size - 1, _KEPT_VALUES).astype(np.intp)]
