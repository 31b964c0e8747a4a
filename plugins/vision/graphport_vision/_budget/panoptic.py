"""What a panoptic model has lost, in PQ."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from graphport.plugin import Request, Tensors
from graphport_vision._budget.maps import AgreementMeter
from graphport_vision._image_model import Array
from graphport_vision._image_task import ImageAdapter
from graphport_vision._panoptic import metrics
from graphport_vision._panoptic.description import QUERY_LOGITS, QUERY_MASKS, StackedSegmenter
from graphport_vision._panoptic.result import Segments
from graphport_vision._panoptic.segments import differing_pixels
from graphport_vision._panoptic.stack import StackAdapter
from graphport_vision._samples.listing import labelled_data

#: The estimate looks at a grid of so many pixels a side.
_GRID = 128


class PanopticMeter(AgreementMeter):
    metric = "PQ"

    def __init__(self, adapter: ImageAdapter[Any], request: Request) -> None:
        sensed: tuple[str, ...] = (QUERY_LOGITS, QUERY_MASKS)
        if isinstance(model := adapter.model, StackedSegmenter):
            assert model.decoding.rows
            sensed = model.decoding.rows.steady
            raw = model.model_copy(update={"outputs": "raw"})
            adapter = StackAdapter(raw.as_json(), adapter.labels, Request())
        super().__init__(adapter, sensed)
        given = labelled_data(request)
        self._labels = metrics.PanopticLabels(adapter.labels, *given) if given else None
        self.labelled = bool(given)

    def label(self, item: Any, sample: Tensors) -> Path:
        return Path(item)

    def guess(self, outputs: Tensors, feeds: Tensors, sample: Tensors | None) -> metrics.Truth:
        found = self.read(outputs, feeds, sample)
        # A pixel without a segment would excuse whatever the reduced model puts there.
        labels = np.append(found.labels, len(self._adapter.labels))
        mask = _on_grid(found.mask) % len(labels)
        return metrics.Truth(mask.astype(np.int16), labels, np.zeros(len(labels), bool))

    def tally(self, truth: Path | metrics.Truth, result: Segments) -> Array:
        classes = len(self._adapter.labels)
        if isinstance(truth, Path):
            assert self._labels
            labelled = self._labels.truth(truth, result.mask.shape)
            return metrics.tally(labelled, result.mask, result.labels, classes)
        return metrics.tally(truth, _on_grid(result.mask), result.labels, classes + 1)[:, :classes]

    def scorer(self, tallies: Sequence[Array]) -> Callable[[Array], float]:
        stacked = np.stack(tallies)
        return lambda times: metrics.figures(np.tensordot(times, stacked, 1))["PQ"]

    def distance(self, expected: Tensors, actual: Tensors) -> float:
        if expected["segments"].shape != actual["segments"].shape:
            return 1
        return differing_pixels(expected, actual) / expected["segments"].size


def _on_grid(mask: Array) -> Array:
    rows, columns = (((np.arange(_GRID) + 0.5) * n / _GRID).astype(np.intp) for n in mask.shape)
    return np.asarray(mask[rows[:, None], columns])
