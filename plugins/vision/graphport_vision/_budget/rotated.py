"""What a rotated detector has lost, in DOTA's mAP. Without labels, it goes as for detectors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from graphport.plugin import Request, Tensors
from graphport_vision._budget.average_precision import Objects, Tally, scorer
from graphport_vision._budget.detection import DetectionMeter
from graphport_vision._image_model import Array
from graphport_vision._rotated import metrics
from graphport_vision._rotated.task import RotatedAdapter


class RotatedMeter(DetectionMeter):
    def __init__(self, adapter: RotatedAdapter, request: Request) -> None:
        super().__init__(adapter, request)
        self.metric = "mAP"

    def _read_labels(self, folder: Path, annotations: Path) -> Any:
        return metrics.DotaLabels(self._adapter.labels, folder, annotations)

    def label(self, item: Any, sample: Tensors) -> Any:
        assert self._annotated is not None
        return self._annotated.objects[item]

    def tally(self, truth: Objects, result: Any) -> tuple[Tally, bool]:
        if truth.chances is None:
            return metrics.tally(truth, result), False
        return super().tally(truth, result)

    def scorer(self, tallies: Sequence[tuple[Tally, bool]]) -> Callable[[Array], float]:
        return scorer([tally for tally, _ in tallies], tallies[0][1], metrics.RECALLS)
