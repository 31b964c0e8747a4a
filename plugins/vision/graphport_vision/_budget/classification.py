"""What a classifier has lost, in top-1 accuracy.

Without labels, an answer is as likely to be right as the FP32 model takes it to be among its five
best. So a swap of two classes that were nearly tied costs nearly nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from graphport.plugin import Request, Tensors
from graphport_vision._classification.metrics import read_table
from graphport_vision._classification.result import Classes
from graphport_vision._classification.task import ClassificationAdapter
from graphport_vision._host_ops import HostOps
from graphport_vision._image_model import Array
from graphport_vision._labelled import locate
from graphport_vision._names import LOGITS
from graphport_vision._samples.listing import labelled_data

_RIVALS = 5


class ClassificationMeter:
    metric = "top1"
    estimates = True
    all_or_nothing = True

    def __init__(self, adapter: ClassificationAdapter, request: Request) -> None:
        self._activate = getattr(HostOps(), adapter.model.activation)
        self._classes = {}
        if given := labelled_data(request):
            table = read_table(given[1], adapter.labels)
            self._classes = {
                path: table[name] for name, path in locate(list(table), *given).items()
            }
        self.labelled = bool(given)

    def label(self, item: Any, sample: Tensors) -> Mapping[int, float]:
        return {self._classes[item]: 1}

    def guess(
        self, outputs: Tensors, feeds: Tensors, sample: Tensors | None
    ) -> Mapping[int, float]:
        best = self.read(outputs, feeds, sample)
        chances = best.scores[:_RIVALS] / max(best.scores[:_RIVALS].sum(), 1e-30)
        return dict(zip(best.labels[:_RIVALS].tolist(), chances.tolist(), strict=True))

    def read(self, outputs: Tensors, feeds: Tensors, sample: Tensors | None) -> Classes:
        scores = self._activate(outputs[LOGITS])[0]
        order = np.argsort(-scores, kind="stable")
        return Classes(order, scores[order])

    def tally(self, truth: Mapping[int, float], result: Classes) -> float:
        return truth.get(int(result.labels[0]), 0) if np.isfinite(result.scores).all() else 0

    def scorer(self, tallies: Sequence[float]) -> Callable[[Array], float]:
        return lambda times: 100 * float(np.average(tallies, weights=times))

    def sensor(self, outputs: Tensors, feeds: Tensors) -> Callable[[Tensors], float]:
        """The squared change of the best logits, apart from a shift of them all."""
        logits = outputs[LOGITS][0]
        best = np.argsort(-logits)[: 2 * _RIVALS]
        return lambda others: float((others[LOGITS][0, best] - logits[best]).var())

    def unscored(self, expected: Tensors, actual: Tensors) -> dict[str, tuple[float, float, float]]:
        return {}

    def distance(self, expected: Tensors, actual: Tensors) -> float:
        wanted, given = expected["scores"], actual["scores"]
        return float(np.abs(wanted - given).sum() / max(wanted.sum() + given.sum(), 1))


meter = ClassificationMeter
