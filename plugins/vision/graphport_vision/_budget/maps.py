"""What the meters of tasks that the host finishes have in common."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphport.plugin import Tensors
from graphport_vision._image_task import ImageAdapter
from graphport_vision._names import INPUT
from graphport_vision._preprocess import whole_input


def relative_change(before: Tensors, names: Sequence[str]) -> Callable[[Tensors], float]:
    """The squared change of those outputs, each as a share of its variance."""
    spreads = {name: np.var(before[name]) + 1e-12 for name in names}
    return lambda after: float(
        sum(np.mean((after[name] - before[name]) ** 2) / spreads[name] for name in names)
    )


class AgreementMeter:
    """Without labels, the FP32 model's results stand for the truth."""

    estimates = True
    all_or_nothing = False

    def __init__(self, adapter: ImageAdapter[Any], sensed: Sequence[str]) -> None:
        self._adapter, self._sensed = adapter, sensed

    def read(self, outputs: Tensors, feeds: Tensors, sample: Tensors | None) -> Any:
        return self._adapter.interpret(outputs, sample or whole_input(feeds[INPUT]))

    def sensor(self, outputs: Tensors, feeds: Tensors) -> Callable[[Tensors], float]:
        return relative_change(outputs, self._sensed)

    def unscored(self, expected: Tensors, actual: Tensors) -> dict[str, tuple[float, float, float]]:
        return {}
