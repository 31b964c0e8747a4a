"""Choosing a calibration method and the layers that stay in float, without seeing the holdout."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import onnx

from graphport.plugin import Meter, Reduction, Tensors, in_parallel, stage, track
from graphport_quantize._runners import GraphRunner
from graphport_quantize.options import BudgetOptions

_ESTIMATED_ON = 48
_RANKED_ON = 12
#: A layer that does little harm on so many samples is not tried on the others.
_GLANCED_AT = 2
_SECOND_CHANCES = 3
#: Each look at the holdout is a chance to pass by luck, so there are few.
_MOST_LOOKS = 4
# Calibration samples flatter a candidate, since its ranges were fitted to them.
_FIRST_GOAL = 0.75
#: After a miss, the share of the budget that the next candidate aims at.
_NEXT_GOAL = 0.6


@dataclass(frozen=True)
class Candidate:
    """What makes a candidate: a calibration method, and the layers that stay in float."""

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


class CandidateSearch:
    """Proposes candidates, from their estimated loss on the calibration samples."""

    def __init__(
        self,
        network: onnx.ModelProto,
        reduction: Reduction,
        emulate: Callable[[onnx.ModelProto], onnx.ModelProto] | None,
        feeds: Sequence[Tensors],
        meter: Meter,
        runner: GraphRunner,
        options: BudgetOptions,
    ) -> None:
        self._network = network
        self._reduction = reduction
        self._emulate = emulate or (lambda graph: graph)
        self._feeds = feeds[:_ESTIMATED_ON]
        self._meter = meter
        self._runner = runner
        self._options = options
        self._drops: dict[Candidate, float] = {}
        self._harms: dict[Candidate, list[float]] = {}

    def propose(self, misses: Sequence[tuple[Candidate, float]]) -> Candidate | None:
        """The next candidate, given the earlier ones with the budgets that they would have needed.

        Each does less harm than the one before, and the last leaves all that it may in float.
        """
        if not misses:
            goal = _FIRST_GOAL * self._options.max_drop
            plain = Candidate(self._reduction.methods[0])
            if self._drop(plain) > goal:
                return self._trimmed(self._fewest(self._drop, goal, 0), goal)
            return plain
        (last, needed), left = misses[-1], _MOST_LOOKS - len(misses)
        least = len(last.floats) + (last.method == self._method)
        if not left or (least and least > len(self._order)):
            return None
        # The estimate has just been wrong, and may be zero by luck. Harm falls smoothly.
        share = _NEXT_GOAL * self._options.max_drop / needed
        if left > 1 and share > 0:
            return self._fewest(self._harm, share * self._harm(last), least)
        return Candidate(self._method, self._order)

    def _with_floats(self, count: int) -> Candidate:
        return Candidate(self._method, self._order[:count] if count else ())

    def _fewest(self, loss: Callable[[Candidate], float], goal: float, least: int) -> Candidate:
        """With as many float layers as meet the goal, found by doubling and then halving."""

        def meets(count: int) -> bool:
            return loss(self._with_floats(count)) <= goal

        missed, count, step = least - 1, least, 1
        while not meets(count):
            if count == len(self._order):
                return self._with_floats(count)
            missed, count, step = count, min(count + step, len(self._order)), 2 * step
        while count - missed > 1:
            middle = (missed + count) // 2
            missed, count = (missed, middle) if meets(middle) else (middle, count)
        return self._with_floats(count)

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
        return min(self._reduction.methods, key=lambda method: self._harm(Candidate(method)))

    @cached_property
    def _order(self) -> tuple[str, ...]:
        """The layers that may return to float, by the harm that each does alone, for its size."""
        reduction = self._reduction
        free = [name for name in reduction.layers if name not in reduction.pinned]
        allowed = [name for name in free if self._leaves_enough([name])]
        if not allowed:
            return ()
        # A float layer costs its own work, and a little for leaving the format.
        toll = max(sum(reduction.layers.values()) / len(reduction.layers) / 4, 1)
        costs = {name: reduction.layers[name] + toll for name in free}
        method, whole = self._method, self._harm_by_sample(Candidate(self._method))

        def alone(name: str) -> tuple[onnx.ModelProto, float]:
            others = tuple(each for each in free if each != name)
            return self._graph(Candidate(method, others)), costs[name] / sum(costs.values())

        with stage("budget", "ranking layers", slow=True):
            graphs = map(alone, track(allowed, "layers"))
            harms = in_parallel(lambda each: self._harm_of_layer(*each, whole), graphs)
            harm = dict(zip(allowed, harms, strict=True))
        order: list[str] = []
        for name in sorted(allowed, key=lambda name: -harm[name] / costs[name]):
            if self._leaves_enough([*order, name]):
                order.append(name)
        return tuple(order)

    def _leaves_enough(self, floats: Sequence[str]) -> bool:
        share = share_of(self._reduction, floats)
        return share > 0 and share >= self._options.min_share

    @cached_property
    def _sensitivities(self) -> list[tuple[Tensors, Callable[[Tensors], float]]]:
        with self._runner.open(self._network) as session:
            return list(
                in_parallel(
                    lambda feed: (feed, self._meter.sensor(session.run([feed])[0], feed)),
                    self._feeds[:_RANKED_ON],
                )
            )

    def _harm(self, candidate: Candidate) -> float:
        """How far the outputs move, as the task weighs it. It has no unit, and little noise."""
        return _total(self._harm_by_sample(candidate))

    def _harm_by_sample(self, candidate: Candidate) -> list[float]:
        if candidate not in self._harms:
            sensors = self._sensitivities
            with self._runner.open(self._graph(candidate)) as session:
                harms = in_parallel(lambda each: each[1](session.run([each[0]])[0]), sensors)
                self._harms[candidate] = list(harms)
        return self._harms[candidate]

    def _harm_of_layer(self, graph: onnx.ModelProto, share: float, whole: Sequence[float]) -> float:
        """``whole`` is the harm of all layers by sample, and ``share`` this one's part of the cost.

        Most layers do far less than that part of the harm, which the most telling samples show.
        """
        harms: list[float] = []
        usual = 0.0
        with self._runner.open(graph) as session:
            for place in sorted(range(len(whole)), key=whole.__getitem__, reverse=True):
                feed, sense = self._sensitivities[place]
                harms.append(sense(session.run([feed])[0]))
                usual += whole[place]
                if len(harms) >= _GLANCED_AT and sum(harms) < share * usual < math.inf:
                    return sum(harms) * sum(whole) / usual
        return _total(harms)

    @cached_property
    def _baseline(self) -> tuple[list[Any], float]:
        meter = self._meter
        with self._runner.open(self._network) as session:

            def score(feed: Tensors) -> tuple[Any, Any]:
                (outputs,) = session.run([feed])
                truth = meter.guess(outputs, feed, None)
                return truth, meter.tally(truth, meter.read(outputs, feed, None))

            truths, tallies = zip(*in_parallel(score, track(self._feeds)), strict=True)
        return list(truths), meter.scorer(tallies)(np.ones(len(tallies)))

    def _drop(self, candidate: Candidate) -> float:
        """The estimated drop, which is 0 where the FP32 model finds nothing to lose."""
        if candidate not in self._drops:
            with stage(
                "budget", f"{candidate.method}, {len(candidate.floats)} float layers", slow=True
            ):
                meter, (truths, before) = self._meter, self._baseline
                with self._runner.open(self._graph(candidate)) as session:

                    def score(each: tuple[Any, Tensors]) -> Any:
                        truth, feed = each
                        return meter.tally(truth, meter.read(session.run([feed])[0], feed, None))

                    tallies = list(in_parallel(score, zip(truths, track(self._feeds), strict=True)))
                after = meter.scorer(tallies)(np.ones(len(tallies)))
            self._drops[candidate] = 0 if math.isnan(before) else max(before - after, 0)
        return self._drops[candidate]

    def _graph(self, candidate: Candidate) -> onnx.ModelProto:
        return self._emulate(self._reduction.build(candidate.method, candidate.floats))


def _total(harms: Sequence[float]) -> float:
    return math.inf if math.isnan(total := sum(harms)) else total
