"""Choosing a method and the float layers. It sees calibration samples only, and no labels."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import onnx

from graphport._budget.bench import Bench
from graphport._progress import stage, track
from graphport.plugin._data import Tensors
from graphport.plugin._precision import BudgetOptions, Meter, Reduction

_ESTIMATED_ON = 48
_RANKED_ON = 12
_SECOND_CHANCES = 3
#: Each look at the unseen inputs is a chance to pass by luck, so there are few.
_MOST_LOOKS = 4
# Calibration samples flatter a candidate, since its ranges were fitted to them.
_FIRST_GOAL = 0.75


@dataclass(frozen=True)
class Candidate:
    method: str
    #: The most harmful first.
    floats: tuple[str, ...] = ()


def share_of(reduction: Reduction, floats: Sequence[str]) -> float:
    """The percentage of the work that is reduced; of the layers, if none multiplies and adds."""
    work = (
        reduction.layers if any(reduction.layers.values()) else dict.fromkeys(reduction.layers, 1)
    )
    left = sum(work[name] for name in {*floats, *reduction.pinned})
    return 100 * (1 - left / sum(work.values()))


class Search:
    def __init__(
        self,
        network: onnx.ModelProto,
        reduction: Reduction,
        emulate: Callable[[onnx.ModelProto], onnx.ModelProto] | None,
        feeds: Sequence[Tensors],
        meter: Meter,
        bench: Bench,
        options: BudgetOptions,
    ) -> None:
        self._network = network
        self._reduction = reduction
        self._emulate = emulate or (lambda graph: graph)
        self._feeds = feeds[:_ESTIMATED_ON]
        self._meter = meter
        self._bench = bench
        self._options = options
        self._drops: dict[Candidate, float] = {}

    def candidates(self) -> Iterator[Candidate]:
        """Each leaves more in float than the one before, and the last as much as is allowed."""
        goal = _FIRST_GOAL * self._options.max_drop
        first = Candidate(self._reduction.methods[0])
        least, looks = 0, _MOST_LOOKS
        if self._drop(first) <= goal:
            yield first
            goal, looks = self._drop(first) / 2, looks - 1
            least = int(self._method == first.method)
        for left in reversed(range(looks)):
            if least and least > len(self._order):
                return
            count = self._fewest(goal, least) if left else len(self._order)
            candidate = self._with_floats(count)
            if left and not least:
                candidate = self._trimmed(candidate, goal)
            yield candidate
            goal = min(goal, self._drop(candidate)) / 2
            least = count + 1

    def _with_floats(self, count: int) -> Candidate:
        return Candidate(self._method, self._order[:count] if count else ())

    def _fewest(self, goal: float, least: int) -> int:
        """The number of float layers that meets the goal, by doubling and then halving."""

        def meets(count: int) -> bool:
            return self._drop(self._with_floats(count)) <= goal

        missed, count, step = least - 1, least, 1
        while not meets(count):
            if count == len(self._order):
                return count
            missed, count, step = count, min(count + step, len(self._order)), 2 * step
        while count - missed > 1:
            middle = (missed + count) // 2
            missed, count = (missed, middle) if meets(middle) else (middle, count)
        return count

    def _trimmed(self, candidate: Candidate, goal: float) -> Candidate:
        """Without those of its largest float layers that the goal does not need."""
        largest = sorted(candidate.floats, key=self._reduction.layers.__getitem__, reverse=True)
        for name in largest[:_SECOND_CHANCES]:
            fewer = replace(candidate, floats=tuple(n for n in candidate.floats if n != name))
            if self._drop(fewer) <= goal:
                candidate = fewer
        return candidate

    @cached_property
    def _method(self) -> str:
        return min(self._reduction.methods, key=lambda method: self._drop(Candidate(method)))

    @cached_property
    def _order(self) -> tuple[str, ...]:
        """The layers that may return to float, by the harm that each does alone, for its size."""
        reduction = self._reduction
        free = [name for name in reduction.layers if name not in reduction.pinned]
        allowed = [name for name in free if self._leaves_enough([name])]
        if not allowed:
            return ()
        harm = {}
        with stage("budget", "ranking layers"):
            feeds = list(self._feeds[:_RANKED_ON])
            with self._bench.open(self._network) as session:
                sensors = [self._meter.sensor(session.run([feed])[0], feed) for feed in feeds]
            for name in track(allowed):
                alone = Candidate(self._method, tuple(other for other in free if other != name))
                readings = zip(sensors, self._outputs(alone, feeds), strict=True)
                total = sum(sense(outputs) for sense, outputs in readings)
                harm[name] = math.inf if math.isnan(total) else total
        # A float layer costs its own work, and a little for leaving the format.
        toll = max(sum(reduction.layers.values()) / len(reduction.layers) / 4, 1)
        order: list[str] = []
        for name in sorted(allowed, key=lambda name: -harm[name] / (reduction.layers[name] + toll)):
            if self._leaves_enough([*order, name]):
                order.append(name)
        return tuple(order)

    def _leaves_enough(self, floats: Sequence[str]) -> bool:
        share = share_of(self._reduction, floats)
        return share > 0 and share >= self._options.min_share

    @cached_property
    def _baseline(self) -> tuple[list[Any], float]:
        meter, truths, tallies = self._meter, [], []
        with self._bench.open(self._network) as session:
            for feed in track(self._feeds):
                (outputs,) = session.run([feed])
                truths.append(meter.guess(outputs, feed, None))
                tallies.append(meter.tally(truths[-1], meter.read(outputs, feed, None)))
        return truths, meter.scorer(tallies)(np.ones(len(tallies)))

    def _drop(self, candidate: Candidate) -> float:
        """The estimated drop, which is 0 where the FP32 model finds nothing to lose."""
        if candidate not in self._drops:
            with stage("budget", f"{candidate.method}, {len(candidate.floats)} float layers"):
                meter, (truths, before) = self._meter, self._baseline
                tallies = []
                with self._bench.open(self._graph(candidate)) as session:
                    for truth, feed in zip(truths, track(self._feeds), strict=True):
                        result = meter.read(session.run([feed])[0], feed, None)
                        tallies.append(meter.tally(truth, result))
                after = meter.scorer(tallies)(np.ones(len(tallies)))
            self._drops[candidate] = 0 if math.isnan(before) else max(before - after, 0)
        return self._drops[candidate]

    def _graph(self, candidate: Candidate) -> onnx.ModelProto:
        return self._emulate(self._reduction.build(candidate.method, candidate.floats))

    def _outputs(self, candidate: Candidate, feeds: Sequence[Tensors]) -> Iterator[Tensors]:
        with self._bench.open(self._graph(candidate)) as session:
            for feed in feeds:
                yield session.run([feed])[0]
