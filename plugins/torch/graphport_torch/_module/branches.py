"""Checking a graph against the inputs for which the module's Python code goes another way."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from functools import cache

import numpy as np
import onnx
import torch
from torch import nn

from graphport import VerificationError
from graphport.graphs import write_graph
from graphport.plugin import Axis, Plan, Runner, Tensors, open_graph, scratch_folder
from graphport_onnx.examples import example_feeds
from graphport_torch._diagnosis import RoundingNoise
from graphport_torch._module.frames import Line
from graphport_torch._module.tape import Guard, Tape, recording
from graphport_torch._state import reference_mode

Lengths = dict[str, int]

#: An axis with no upper end is searched up to here.
_LONGEST = 16384
#: Up to so many combinations of lengths, all are tried.
_FEW = 32
_MOST_VALUES = 2**25
_MOST_WAYS, _TRIES, _DEPTH = 16, 4, 3
_STRIDES = (1, 2, 4, 8, 16, 32)
_GROSS = 1e-3
_UNCHECKED = (
    "With verify=False, only the branch that the example takes is converted, and it is not checked."
)


def trace(network: nn.Module, feeds: Tensors) -> Tape | None:
    """None if the network does not take these feeds, or cannot be traced."""
    with suppress(Exception), recording(network) as tape:
        torch.jit.trace(network, tuple(map(torch.tensor, feeds.values())), check_trace=False)
        return tape
    return None


def check_branches(
    network: nn.Module, plan: Plan, tape: Tape, graph: onnx.ModelProto, *, keeps_numbers: bool
) -> None:
    """Raises for a line that the graph gets wrong, or of which that cannot be ruled out.

    ``keeps_numbers`` is for an exporter that turns ``.item()`` and the like into operators.
    """
    with ExitStack() as stack:

        @cache
        def runner() -> Runner:
            path = stack.enter_context(scratch_folder()) / "model.onnx"
            write_graph(graph, path)
            return stack.enter_context(closing(open_graph(path)))

        traced = {name: axis.traced for name, axis in plan.traced_axes.items()}
        _Search(network, plan, runner, keeps_numbers).explore(tape, traced, _DEPTH)


class _Search:
    def __init__(
        self, network: nn.Module, plan: Plan, runner: Callable[[], Runner], keeps_numbers: bool
    ) -> None:
        self._network, self._plan, self._runner = network, plan, runner
        self._keeps_numbers = keeps_numbers
        self._explored: set[Line] = set()

    def explore(self, tape: Tape, base: Lengths, depth: int) -> None:
        """The other way of one condition can lead to conditions that the example never reached."""
        guards = [guard for guard in tape.guards if guard.line not in self._explored]
        self._explored |= {guard.line for guard in guards}
        usual = tape.replay(guards, self._shapes(base))
        for guard in guards:
            if guard not in usual and self._is_doubtful(guard):
                raise _on_values(guard)
        for changed, choices in self._other_ways(tape, usual, base):
            for lengths in choices:
                if self._compare(lengths, changed[0].line):
                    if depth and (further := trace(self._network, self._feeds(lengths))):
                        self.explore(further, lengths, depth - 1)
                    break

    def _other_ways(
        self, tape: Tape, usual: Mapping[Guard, str], base: Lengths
    ) -> Sequence[tuple[Sequence[Guard], Sequence[Lengths]]]:
        """Each group of guards that can change together, with some lengths at which it does."""
        guards, axes = list(usual), self._plan.axes
        if not (guards and axes):
            return []
        every = _every_combination(axes)
        ways: dict[object, list[Lengths]] = defaultdict(list)
        changes: dict[object, list[Guard]] = {}
        for lengths in every or _combinations(axes, base, tape.integers(guards)):
            now = tape.replay(guards, self._shapes(lengths))
            changed = [guard for guard in now if now[guard] != usual[guard]]
            for guard in () if every else changed:
                if not guard.is_branch and self._is_doubtful(guard):
                    raise _on_lengths(guard)
            if changed:
                way = str(lengths) if every else frozenset(changed)
                ways[way].append(lengths)
                changes[way] = changed
        found = [(changes[way], _likeliest(each, base)) for way, each in ways.items()]
        # Each line gets its turn before one gets a second.
        turns: dict[Line, Iterator[int]] = defaultdict(itertools.count)
        found.sort(key=lambda each: min(next(turns[line]) for line in {g.line for g in each[0]}))
        return found if every else found[:_MOST_WAYS]

    def _compare(self, lengths: Lengths, line: Line) -> bool:
        """False if the module itself refuses these lengths."""
        where = ", ".join(f"{name} {length}" for name, length in lengths.items())
        if max(map(math.prod, self._shapes(lengths))) > _MOST_VALUES:
            raise _refusal(
                f"At {where}, which is too large to try, the module goes another way", line
            )
        feeds = self._feeds(lengths)
        try:
            expected = self._run(feeds)
        except Exception:  # a module refuses an input with whatever error it likes
            return False
        with RoundingNoise():
            noisy = self._run(feeds)
        runner = self._runner()
        try:
            right = all(map(_close, expected, noisy, runner.run(feeds).values()))
        except Exception:
            right = False
        if not right:
            raise _refusal(
                f"The graph is wrong at {where}, where the module goes another way", line
            )
        return True

    def _is_doubtful(self, guard: Guard) -> bool:
        return not guard.line.in_library and (guard.is_branch or not self._keeps_numbers)

    def _run(self, feeds: Tensors) -> list[np.ndarray]:
        with reference_mode():
            return [each.numpy() for each in self._network(*map(torch.tensor, feeds.values()))]

    def _shapes(self, lengths: Lengths) -> list[tuple[int, ...]]:
        return [spec.shape_at(lengths) for spec in self._plan.inputs]

    def _feeds(self, lengths: Lengths) -> Tensors:
        """A repeated or constant example could give the same result on both ways."""
        random, feeds = np.random.default_rng(0), dict(example_feeds(self._plan, lengths))
        for name, array in feeds.items():
            if array.dtype.kind == "f" and array.size:
                spread = np.ptp(array) or 1
                feeds[name] = np.asarray(
                    array.min() + spread * random.random(array.shape), array.dtype
                )
        return feeds


def _every_combination(axes: Mapping[str, Axis]) -> list[Lengths]:
    """Nothing, if there are too many."""
    spans = [range(axis.extent.low, (axis.extent.high or _LONGEST) + 1) for axis in axes.values()]
    if math.prod(map(len, spans)) > _FEW:
        return []
    return [dict(zip(axes, each, strict=True)) for each in itertools.product(*spans)]


def _combinations(axes: Mapping[str, Axis], base: Lengths, constants: set[int]) -> list[Lengths]:
    """Each axis alone, and those of like length together, at the lengths where code may change."""
    found = []
    for name, axis in axes.items():
        own = base[name]
        lengths = {*range(1, 9), *range(own - 4, own + 5), *(own + step for step in _STRIDES)}
        lengths |= {2**power + step for power in range(3, 15) for step in (0, 1)}
        lengths |= {2 * own, axis.extent.high or _LONGEST}
        lengths |= {each + step for each in constants for step in (-1, 1)}
        lengths |= {each * stride for each in constants for stride in _STRIDES}
        alike = [other for other in axes if own / 4 <= base[other] <= own * 4]
        for length in sorted(each for each in lengths if each <= (axis.extent.high or _LONGEST)):
            for names in ([name], alike):
                found.append(base | {each: axes[each].extent.clamp(length) for each in names})
    return list({str(each): each for each in found}.values())


def _likeliest(choices: list[Lengths], base: Lengths) -> list[Lengths]:
    """The nearest to the example, and the nearest that are round, which more modules take."""

    def distance(lengths: Lengths) -> float:
        return sum(abs(math.log(lengths[name] / base[name])) for name in base)

    nearest = sorted(choices, key=distance)
    round_ones = [c for c in nearest if all(c[n] == base[n] or c[n] % _STRIDES[-1] == 0 for n in c)]
    return [
        *nearest[:_TRIES],
        *(each for each in round_ones[:_TRIES] if each not in nearest[:_TRIES]),
    ]


def _close(expected: np.ndarray, noisy: np.ndarray, actual: np.ndarray) -> bool:
    if expected.shape != noisy.shape:  # a tie, which shows nothing
        return True
    expected, noisy, actual = (np.nan_to_num(e.astype(float)) for e in (expected, noisy, actual))
    limit = _GROSS * np.abs(expected).max(initial=0) + 3 * np.abs(noisy - expected).max(initial=0)
    return expected.shape == actual.shape and bool((np.abs(actual - expected) <= limit).all())


def _refusal(cause: str, line: Line) -> VerificationError:
    return VerificationError(
        f"{cause} than for the example. A trace holds one way only. See {line}",
        "Write that step without a condition on the length, or ask for a size and a batch "
        "for which it always goes one way.",
    )


def _on_values(guard: Guard) -> VerificationError:
    what = "branches on" if guard.is_branch else "makes Python numbers of"
    return VerificationError(
        f"The module {what} its input's values, and a trace holds only the example's. "
        f"See {guard.line}",
        "Keep that step in tensors, as with torch.where, or put it in a function with "
        f"@torch.jit.script. {_UNCHECKED}",
    )


def _on_lengths(guard: Guard) -> VerificationError:
    return VerificationError(
        "The module turns the length of a dynamic axis into a Python number, and a trace holds "
        f"only the example's. See {guard.line}",
        "Use x.shape[...] as it is, without int(), len() or range(), or fix that axis's length.",
    )
