"""Running samples through a backend's runner: batches, and the tensor contract."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np

from graphport.plugin._data import Interface, Tensors
from graphport.plugin._records import Contract, Runner

# Larger batches gain little, and their memory grows with them.
_LARGEST_BATCH = 8


def shapes_of(tensors: Tensors) -> tuple[tuple[int, ...], ...]:
    return tuple(array.shape for array in tensors.values())


def stacked(feeds: Sequence[Tensors], interface: Interface) -> Tensors:
    """One batch. The last sample is repeated where the graph takes no fewer."""
    filled = [*feeds, *[feeds[-1]] * (interface.batch.low - len(feeds) if interface.batch else 0)]
    if len(filled) == 1:
        return filled[0]
    return {name: np.concatenate([feed[name] for feed in filled]) for name in feeds[0]}


def under_file_names(feeds: Tensors, interface: Interface) -> Tensors:
    """By position, since a contract's file may have had its names from the user."""
    return dict(zip((spec.name for spec in interface.inputs), feeds.values(), strict=True))


class Session:
    def __init__(
        self,
        runner: Runner,
        interface: Interface,
        contract: Contract | None,
        taps: Sequence[str] = (),
    ) -> None:
        self._runner = runner
        self._interface = interface
        self._contract = contract
        self._taps = taps
        self._turn = nullcontext() if getattr(runner, "thread_safe", False) else threading.Lock()

    @property
    def batch_size(self) -> int:
        """How many samples are best run at once."""
        return self._interface.batch.clamp(_LARGEST_BATCH) if self._interface.batch else 1

    def run(self, feeds: Sequence[Tensors]) -> list[Tensors]:
        """The outputs of samples that fit one batch, or that differ in shape."""
        batch = self._interface.batch
        if batch is None:
            return [self._run_graph(feed) for feed in feeds]
        if len(set(map(shapes_of, feeds))) > 1:
            return [self.run([feed])[0] for feed in feeds]
        outputs = self._run_graph(stacked(feeds, self._interface))
        if len(feeds) == batch.low == 1:
            return [outputs]
        return [
            {name: array[row : row + 1] for name, array in outputs.items()}
            for row in range(len(feeds))
        ]

    def run_all(self, feeds: Sequence[Tensors]) -> list[Tensors]:
        """The outputs of any number of samples."""
        step = self.batch_size
        return [
            each for at in range(0, len(feeds), step) for each in self.run(feeds[at : at + step])
        ]

    def _run_graph(self, feeds: Tensors) -> Tensors:
        with self._turn:
            if self._contract is None:
                return self._runner.run(feeds)
            outputs = self._runner.run(under_file_names(feeds, self._interface))
        delivered = {spec.name: outputs[spec.name] for spec in self._interface.outputs}
        read = self._contract.read(delivered, feeds, self._interface.description)
        return {**read, **{tap: outputs[tap] for tap in self._taps if tap in outputs}}
