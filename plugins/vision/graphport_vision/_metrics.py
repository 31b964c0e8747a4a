"""What the tasks' metrics share."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from graphport.plugin import Request, Tensors
from graphport_vision._description import Array
from graphport_vision._files import labelled_data
from graphport_vision._names import INPUT
from graphport_vision._preprocess import whole_input

if TYPE_CHECKING:
    from graphport_vision._adapter import ImageAdapter

AdapterT = TypeVar("AdapterT", bound="ImageAdapter[Any]")
#: For each class that occurs: its scorer, and the number of inputs that have it.
ClassScorers = dict[int, tuple[Callable[[Array], float], int]]


class ImageMeter(Generic[AdapterT]):
    """The parts of a ``Meter`` that most tasks have in common.

    Args:
        adapter: The task's, for the model that is measured.
        request: The options of the conversion, which may name labelled images.
    """

    estimates = True
    all_or_nothing = False

    def __init__(self, adapter: AdapterT, request: Request) -> None:
        self._adapter = adapter
        given = labelled_data(request)
        self._truths: Any = self.read_labels(*given) if given else None
        self.labelled = bool(given)

    def read_labels(self, folder: Path, annotations: Path) -> Any:
        """The truth of each image, by its path.

        Args:
            folder: The one that ``--images`` names.
            annotations: The path that ``--annotations`` names.
        """
        raise NotImplementedError

    def label(self, item: Any, sample: Tensors) -> Any:
        return self._truths[item]

    def read(self, outputs: Tensors, feeds: Tensors, sample: Tensors | None) -> Any:
        return self._adapter.interpret(outputs, sample or whole_input(feeds[INPUT]))

    def scorer(self, tallies: Sequence[Any]) -> Callable[[Array], float]:
        """The mean, in points, of tallies from 0 to 1."""
        return lambda times: 100 * float(np.average(tallies, weights=times))

    def unscored(self, expected: Tensors, actual: Tensors) -> dict[str, tuple[float, float, float]]:
        return {}


def relative_change(before: Tensors, names: Sequence[str]) -> Callable[[Tensors], float]:
    """The squared change of those outputs, each as a share of its variance.

    Args:
        before: The outputs of the FP32 network.
        names: Those that count.
    """
    spreads = {name: np.var(before[name]) + 1e-12 for name in names}
    return lambda after: float(
        sum(np.mean((after[name] - before[name]) ** 2) / spreads[name] for name in names)
    )


def on_grid(plane: Array, side: int) -> Array:
    """The pixels at the centres of a grid of so many cells a side."""
    rows, columns = (((np.arange(side) + 0.5) * n / side).astype(np.intp) for n in plane.shape)
    return np.asarray(plane[rows[:, None], columns])


def subsample(array: Array, count: int) -> Array:
    """About so many values, from all rows, columns and channels."""
    return np.ravel(array)[:: subsample_stride(array.size, count)].copy()


def subsample_stride(size: int, count: int) -> int:
    stride = math.ceil(size / count)
    while math.gcd(stride, size) > 1:  # or it could stay in a few columns
        stride += 1
    return stride
