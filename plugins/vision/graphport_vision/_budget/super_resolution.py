"""What an upscaler has lost, in decibels of PSNR.

Without full-size images, the FP32 model is taken to miss them by a usual amount, and the reduced
model's distance from it is added to that error.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from graphport.plugin import Request, Tensors
from graphport_vision._image_model import Array
from graphport_vision._names import INPUT
from graphport_vision._preprocess import whole_input
from graphport_vision._samples.listing import labelled_data
from graphport_vision._super_resolution import metrics, pixels
from graphport_vision._super_resolution.description import PIXELS, UPSCALED
from graphport_vision._super_resolution.result import Upscaled
from graphport_vision._super_resolution.task import UpscalingAdapter

# 35 dB. The better the model is taken to be, the more an error costs.
_USUAL_SQUARED_ERROR = 255**2 / 10**3.5
_KEPT_VALUES = 16384


@dataclass(frozen=True)
class _Label:
    file: Path
    #: Of the whole upscaled image, and of the part in it that the sample shows.
    size: Array
    corner: Array


class UpscalingMeter:
    metric = "PSNR"
    estimates = True
    all_or_nothing = False

    def __init__(self, adapter: UpscalingAdapter, request: Request) -> None:
        self._adapter = adapter
        self._model = adapter.model
        given = labelled_data(request)
        self._full_size = dict(metrics.image_pairs(*given, self._model.scale)) if given else {}
        self.labelled = bool(given)

    def label(self, item: Any, sample: Tensors) -> _Label:
        size, corner = (sample[key] * self._model.scale for key in ("original_size", "corner"))
        return _Label(self._full_size[item], size, corner)

    def guess(self, outputs: Tensors, feeds: Tensors, sample: Tensors | None) -> Array:
        return pixels.spread(self.read(outputs, feeds, sample).image, _KEPT_VALUES)

    def read(self, outputs: Tensors, feeds: Tensors, sample: Tensors | None) -> Upscaled:
        return self._adapter.interpret(outputs, sample or whole_input(feeds[INPUT]))

    def tally(self, truth: _Label | Array, result: Upscaled) -> float:
        image, model = result.image, self._model
        if not isinstance(truth, _Label):
            gaps = pixels.spread(image, _KEPT_VALUES) - truth.astype(np.float64)
            return metrics.psnr(_USUAL_SQUARED_ERROR + float(np.mean(gaps**2)))
        whole = metrics.read_full_size(truth.file, tuple(truth.size), model.scale)
        top, left = truth.corner
        wanted = whole[top : top + image.shape[0], left : left + image.shape[1]]
        gaps = metrics.scored_part(wanted, model) - metrics.scored_part(image, model)
        return metrics.psnr(float(np.mean(gaps**2))) if gaps.size else np.nan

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

    def unscored(self, expected: Tensors, actual: Tensors) -> dict[str, tuple[float, float, float]]:
        return {}

    def distance(self, expected: Tensors, actual: Tensors) -> float:
        if not np.array_equal(expected["size"], actual["size"]):
            return 1
        gaps = actual[PIXELS] - expected[PIXELS].astype(np.float64)
        return float(np.sqrt(np.mean(gaps**2))) / 255
