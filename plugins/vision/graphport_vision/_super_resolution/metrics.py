"""PSNR and SSIM, for ``eval`` and for the accuracy budget."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np

from graphport.plugin import RequestError, Tensors
from graphport_vision._adapter import Predict
from graphport_vision._description import Array
from graphport_vision._files import paired_images
from graphport_vision._images import read_image
from graphport_vision._metrics import ImageMeter, subsample
from graphport_vision._super_resolution.description import PIXELS, UPSCALED, Upscaled, Upscaler

if TYPE_CHECKING:
    from graphport_vision._super_resolution.task import UpscalingAdapter

_FORMAT = "Give a folder with the full-size version of each image, under the same name."
_BGR_TO_LUMA, _BLACK = np.array([24.966, 128.553, 65.481]) / 255, 16
# SSIM's window and stabilisers, as Wang and others chose them.
_WINDOW, _SIGMA = 11, 1.5
_FOR_MEANS, _FOR_VARIANCES = (0.01 * 255) ** 2, (0.03 * 255) ** 2
_HIGHEST_PSNR = 100
_STRIP = 64

# 35 dB. The better the model is taken to be, the more an error costs.
_USUAL_SQUARED_ERROR = 255**2 / 10**3.5
_KEPT_VALUES = 16384


def score_upscaler(
    predict: Predict, model: Upscaler, folder: Path, annotations: Path
) -> dict[str, float | int]:
    """Means over the images. PSNR is in decibels, and SSIM in points up to 100."""
    scores = []
    pairs = image_pairs(folder, annotations, model.scale)
    for small, pixels in predict.each_image(list(pairs)):
        large, given = pairs[small], predict(pixels).image
        wanted = read_full_size(large, given.shape, model.scale)
        if min(given.shape[:2]) < 2 * model.unscored_border + _WINDOW:
            raise RequestError(f"{large} is too small to be scored.", "Leave that image out.")
        scores.append(_figures(wanted, given, model))
    means = np.mean(scores, axis=0).tolist()
    return {"PSNR": means[0], "SSIM": means[1], "images": len(scores)}


def _figures(wanted: Array, given: Array, model: Upscaler) -> tuple[float, float]:
    """In strips of rows, since SSIM makes a dozen float64 copies of what it is given."""
    border = 2 * model.unscored_border
    height = len(given) - border
    errors, similarities = [], []
    for top in range(0, height, _STRIP):
        rows = slice(top, top + _STRIP + _WINDOW - 1 + border)
        first, second = (scored_part(image[rows], model) for image in (wanted, given))
        errors += ((first - second)[:_STRIP] ** 2).reshape(-1, first[0].size).mean(1).tolist()
        if len(first) >= _WINDOW:
            similarities += [_ssim(first, second)] * (len(first) - _WINDOW + 1)
    return psnr(float(np.mean(errors))), 100 * float(np.mean(similarities))


def psnr(squared_error: float) -> float:
    """Capped, so that one flat image cannot make a mean infinite."""
    return float(-10 * np.log10(max(squared_error / 255**2, 10 ** (-_HIGHEST_PSNR / 10))))


def scored_part(image: Array, model: Upscaler) -> Array:
    border = model.unscored_border
    inner = image[border : image.shape[0] - border, border : image.shape[1] - border]
    return inner @ _BGR_TO_LUMA + _BLACK if model.scores_luma else inner.astype(np.float64)


def read_full_size(path: Path, shape: tuple[int, ...], scale: int) -> Array:
    """Without the last rows and columns that a side off the scale has over."""
    image = read_image(path)
    if any(not 0 <= image.shape[axis] - shape[axis] < scale for axis in (0, 1)):
        raise RequestError(
            f"{path} is {image.shape[0]}x{image.shape[1]}, "
            f"but its small image gives {shape[0]}x{shape[1]}.",
            f"The full-size images must have {scale} times the sides of those in --images.",
        )
    return image[: shape[0], : shape[1]]


def image_pairs(folder: Path, annotations: Path, scale: int) -> dict[Path, Path]:
    return paired_images(folder, annotations, "full-size image", _FORMAT, ending=f"x{scale}")


def _ssim(first: Array, second: Array) -> float:
    def local_mean(values: Array) -> Array:
        edge = _WINDOW // 2
        return cv2.GaussianBlur(values, (_WINDOW, _WINDOW), _SIGMA)[edge:-edge, edge:-edge]

    a, b = local_mean(first), local_mean(second)
    covariance = local_mean(first * second) - a * b
    variances = local_mean(first**2 + second**2) - a**2 - b**2
    brightness = (2 * a * b + _FOR_MEANS) / (a**2 + b**2 + _FOR_MEANS)
    structure = (2 * covariance + _FOR_VARIANCES) / (variances + _FOR_VARIANCES)
    return float(np.mean(brightness * structure))


@dataclass(frozen=True)
class _Label:
    file: Path
    #: Of the whole upscaled image, and of the part in it that the sample shows.
    size: Array
    corner: Array


class UpscalingMeter(ImageMeter["UpscalingAdapter"]):
    """Measures what an upscaler has lost, in decibels of PSNR.

    Without full-size images, the FP32 model is taken to miss them by a usual amount, and the
    reduced model's distance from it is added to that error.
    """

    metric = "PSNR"
    _adapter: UpscalingAdapter

    def read_labels(self, folder: Path, annotations: Path) -> Any:
        return image_pairs(folder, annotations, self._adapter.model.scale)

    def label(self, item: Any, sample: Tensors) -> _Label:
        scale = self._adapter.model.scale
        return _Label(self._truths[item], sample["original_size"] * scale, sample["corner"] * scale)

    def guess(self, outputs: Tensors, feeds: Tensors, sample: Tensors | None) -> Array:
        return subsample(self.read(outputs, feeds, sample).image, _KEPT_VALUES)

    def tally(self, truth: _Label | Array, result: Upscaled) -> float:
        image, model = result.image, self._adapter.model
        if not isinstance(truth, _Label):
            gaps = subsample(image, _KEPT_VALUES) - truth.astype(np.float64)
            return psnr(_USUAL_SQUARED_ERROR + float(np.mean(gaps**2)))
        whole = read_full_size(truth.file, tuple(truth.size), model.scale)
        top, left = truth.corner
        wanted = whole[top : top + image.shape[0], left : left + image.shape[1]]
        gaps = scored_part(wanted, model) - scored_part(image, model)
        return psnr(float(np.mean(gaps**2))) if gaps.size else np.nan

    def scorer(self, tallies: Sequence[float]) -> Callable[[Array], float]:
        scored = np.isfinite(tallies)
        values = np.array(tallies)[scored]

        def score(times: Array) -> float:
            weights = times[scored]
            return float(np.average(values, weights=weights)) if weights.any() else np.nan

        return score

    def sensor(self, outputs: Tensors, feeds: Tensors) -> Callable[[Tensors], float]:
        before = outputs[UPSCALED]
        return lambda others: float(np.mean((others[UPSCALED] - before) ** 2))

    def distance(self, expected: Tensors, actual: Tensors) -> float:
        if not np.array_equal(expected["size"], actual["size"]):
            return 1
        gaps = actual[PIXELS] - expected[PIXELS].astype(np.float64)
        return float(np.sqrt(np.mean(gaps**2))) / 255
