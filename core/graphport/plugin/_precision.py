"""Reduced precision: the records that make it, and what a task measures of it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from graphport.plugin._data import Conversion, Tensors
from graphport.plugin._options import Options, option
from graphport.plugin._records import Record

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from onnx import ModelProto


class BudgetOptions(Options):
    """The core's own options for the accuracy budget."""

    max_drop: float = option(
        1.0, "Points of the task's metric that reduced precision may cost.", metavar="POINTS", ge=0
    )
    min_share: float = option(
        25.0,
        "Share of the multiply-accumulates that must stay at reduced precision.",
        metavar="PERCENT",
        ge=0,
        le=100,
    )


class Reduction(Protocol):
    """A network whose ranges are known, and from which candidates are made."""

    @property
    def layers(self) -> Mapping[str, int]:
        """Each layer's multiply-accumulates."""

    @property
    def pinned(self) -> Mapping[str, str]:
        """The layers that stay in FP32 in every candidate, each with the reason."""

    @property
    def methods(self) -> Sequence[str]:
        """The ways to choose ranges, the most promising first."""

    def build(self, method: str, floats: Collection[str]) -> ModelProto:
        """The network with these further layers in FP32. Its inputs and outputs are unchanged."""


@dataclass(frozen=True, kw_only=True)
class Reducer(Record):
    """Takes the raw network to the precision that it is named after."""

    #: Observes the FP32 network on batches of feeds.
    calibrate: Callable[[ModelProto, Conversion, Sequence[Tensors]], Reduction]
    #: Whether the feeds must be the user's. If not, they are verification's cases as well.
    needs_samples: bool
    #: The RMS error, as a share of a tensor's RMS, that is allowed where no budget was measured.
    tolerance: float
    min_opset: int = 11
    #: Gives a graph that rounds in FP32 as the given one would at its own precision. It is for
    #: measuring, where runtimes may compute more exactly than the hardware will.
    emulate: Callable[[ModelProto], ModelProto] | None = None


class Meter(Protocol):
    """Measures what a reduced model has lost. ``outputs`` and ``feeds`` are the raw network's.

    A truth is what one input should give, and a tally is how a result compares with it. Both are
    the meter's own, and are kept for every input, so they are small.
    """

    #: The metric's name. It is in points from 0 to 100, and more is better.
    metric: str
    #: Whether the request names labels.
    labelled: bool
    #: Whether the truths from ``guess`` only stand in for labels.
    estimates: bool
    #: Whether one input is simply right or wrong, so that few inputs can hide a large loss.
    all_or_nothing: bool

    def label(self, item: Any, sample: Tensors) -> Any:
        """The truth, from the labels of one of the user's files."""

    def guess(self, outputs: Tensors, feeds: Tensors, sample: Tensors | None) -> Any:
        """The truth, from the FP32 network. With no sample, the feeds are the input itself."""

    def read(self, outputs: Tensors, feeds: Tensors, sample: Tensors | None) -> Any:
        """The result, as ``Adapter.interpret`` gives it for the finished graph."""

    def tally(self, truth: Any, result: Any) -> Any: ...

    def scorer(self, tallies: Sequence[Any]) -> Callable[[NDArray[Any]], float]:
        """The metric, given how often each input counts. NaN if there is nothing to score."""

    def sensor(self, outputs: Tensors, feeds: Tensors) -> Callable[[Tensors], float]:
        """A smooth measure of how far other outputs are from these, to rank layers by."""

    def distance(self, expected: Tensors, actual: Tensors) -> float:
        """From 0 to 1: how far apart the "results" of two observations are."""

    def unscored(
        self, expected: Tensors, actual: Tensors
    ) -> Mapping[str, tuple[float, float, float]]:
        """For parts of the results that the metric leaves out: gap, limit and this input's weight.

        The gap is NaN where there is nothing to compare. An input in which the source is sure of
        nothing weighs little.
        """
