"""Running two bundles on the same inputs, and scoring both against one truth."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from graphport.plugin import (
    Meter,
    OpenBundle,
    Request,
    RequestError,
    Session,
    Tensors,
    readable,
    track,
)
from graphport_quantize.accuracy import estimate_drop

#: With fewer inputs that count, the bootstrap gives an interval that is too narrow.
_FEWEST_FOR_AN_INTERVAL = 8


@dataclass
class Side:
    opened: OpenBundle
    session: Session
    tallies: list[Any] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)

    def predict(self, sample: Tensors) -> Any:
        adapter, start = self.opened.adapter, time.perf_counter()
        result = adapter.interpret(self.session.run([adapter.feed(sample)])[0], sample)
        self.seconds.append(time.perf_counter() - start)
        return result

    def facts(self) -> dict[str, Any]:
        """The size is that of the files which its runtime is given."""
        bundle, target = self.opened.bundle, self.opened.targets[0]
        folder = target.artifact.folder
        own = [] if bundle.single_file else [path for path in folder.rglob("*") if path.is_file()]
        files = own or bundle.model.parent.glob(f"{bundle.model.name}*")
        return {
            "bundle": str(bundle.path),
            "backend": target.backend.name,
            "precision": bundle.manifest.precision,
            "megabytes": round(sum(path.stat().st_size for path in files) / 1e6, 3),
            "milliseconds": round(1000 * median(self.seconds), 3),
        }


@dataclass(frozen=True)
class Scores:
    old: float
    new: float
    drop: float
    #: Of the drop, at 95%.
    interval: tuple[float, float] | None

    @classmethod
    def of(
        cls, old: Callable[[Any], float], new: Callable[[Any], float], count: int, telling: int
    ) -> Scores:
        """``telling`` counts the inputs that have a say in it."""
        before, after, interval = old(np.ones(count)), new(np.ones(count)), None
        if telling >= _FEWEST_FOR_AN_INTERVAL:
            low, high = estimate_drop(old, new, count, 1, all_or_nothing=False).interval
            interval = round(low, 3), round(high, 3)
        return cls(round(before, 3), round(after, 3), round(before - after, 3), interval)


class Comparison:
    def __init__(
        self, old: OpenBundle, new: OpenBundle, request: Request, stack: ExitStack
    ) -> None:
        _require_alike(old, new)
        if not old.task.meter:
            raise RequestError(f"The task {old.task.name} has no metric.", "Compare `run --json`.")
        noun = old.adapter.item_name
        if not (paths := old.adapter.user_inputs(request, ())):
            raise RequestError(f"A comparison needs {noun}s.", "Give --images with typical ones.")
        new.adapter.user_inputs(request, ())  # some tasks then take only a part of each
        self.meter: Meter = old.task.meter(old.adapter, request)
        self.old, self.new = (
            Side(each, each.session(stack.enter_context(closing(each.start()))))
            for each in (old, new)
        )
        truth_of = self.meter.label if self.meter.labelled else self._guesser(stack)
        self.paths: list[Path] = []
        self._truths = []
        self._gaps: dict[tuple[str, float], list[tuple[float, float]]] = defaultdict(list)
        self._scorer = getattr(self.meter, "own_scorer", self.meter.scorer)
        for path, sample in readable(old.adapter.prepare, track(paths, f"{noun}s")):
            self.paths.append(path)
            self._truths.append(truth := truth_of(path, sample))
            _require_same_reading(old, new, path)
            results = self.old.predict(sample), self.new.predict(new.adapter.prepare(path))
            self.old.tallies.append(self.meter.tally(truth, results[0]))
            try:
                self.new.tallies.append(self.meter.tally(truth, results[1]))
            except (KeyError, ValueError) as error:
                raise RequestError(
                    f"The new model's results for {path} have another form than the old one's.",
                    "Give two bundles whose outputs have the same names and sizes.",
                ) from error
            if beyond := getattr(self.meter, "beyond_metric", None):
                for name, (gap, limit, weight) in beyond(*results).items():
                    self._gaps[name, limit] += [(gap, weight)] * (weight > 0)

    def beyond_metric(self) -> list[dict[str, Any]]:
        """How far the models are apart in what the metric leaves out, such as masks."""
        return [
            {
                "name": name,
                "gap": round(float(np.average(gaps, weights=weights)), 4),
                "limit": limit,
            }
            for (name, limit), pairs in self._gaps.items()
            if pairs
            for gaps, weights in [zip(*pairs, strict=True)]
        ]

    def overall(self) -> Scores:
        scorers = (self._scorer(side.tallies) for side in (self.old, self.new))
        return Scores.of(next(scorers), next(scorers), len(self.paths), len(self.paths))

    def by_class(self) -> dict[int, Scores]:
        """For the classes that occur, if the task's meter can tell them apart."""
        if not (split := getattr(self.meter, "class_scorers", None)):
            return {}
        old, new = (split(self._truths, side.tallies) for side in (self.old, self.new))
        return {
            label: Scores.of(scorer, new[label][0], len(self.paths), telling)
            for label, (scorer, telling) in sorted(old.items())
        }

    def most_different(self, count: int) -> list[tuple[Path, float, float]]:
        """Inputs, each with its own old and new score."""
        scores = np.nan_to_num(
            [[self._scorer([t])(np.ones(1)) for t in side.tallies] for side in (self.old, self.new)]
        )
        gaps = np.abs(scores[0] - scores[1])
        places = np.argsort(-gaps, kind="stable")[:count]
        return [
            (self.paths[n], float(scores[0, n]), float(scores[1, n])) for n in places if gaps[n]
        ]

    def _guesser(self, stack: ExitStack) -> Callable[[Any, Any], Any]:
        """Pseudo-labels come from the old bundle's FP32 network."""
        opened = self.old.opened
        if not opened.bundle.manifest.network:
            raise RequestError(
                f"{opened.bundle.path} holds no FP32 network that could stand in for labels.",
                "Give --annotations, or an FP32 bundle as the old one.",
            )
        network = stack.enter_context(opened.network(opened.registry.fallback_backend(), Request()))

        def guess(_: Any, sample: Any) -> Any:
            feeds = opened.adapter.network_feed(sample)
            return self.meter.guess(network.run([feeds])[0], feeds, sample)

        return guess


def _require_alike(old: OpenBundle, new: OpenBundle) -> None:
    paths = old.bundle.path, new.bundle.path
    if old.task.name != new.task.name:
        raise RequestError(
            f"{paths[0]} is for {old.task.name}, and {paths[1]} is for {new.task.name}.",
            "Give two bundles of one task.",
        )
    ours, theirs = (each.bundle.manifest.labels for each in (old, new))
    if list(ours) == list(theirs):
        return
    only = [_some([n for n in a if n not in b]) for a, b in ((ours, theirs), (theirs, ours))]
    parts = [f"only {path} has {names}" for path, names in zip(paths, only, strict=True) if names]
    place, (a, b) = next((n, p) for n, p in enumerate(zip_longest(ours, theirs)) if p[0] != p[1])
    difference = ", and ".join(parts) or f"class {place} is {a!r} in one, and {b!r} in the other"
    raise RequestError(
        f"The bundles have different classes: {difference}.",
        "If only the names differ, convert one of them with --labels FILE.",
    )


def _require_same_reading(old: OpenBundle, new: OpenBundle, path: Path) -> None:
    """Results lie in an image as its model has read it."""
    if old.bundle.manifest.description == new.bundle.manifest.description:
        return  # as for most retrained models, which saves decoding it twice more
    ours, theirs = (each.adapter.read(path) for each in (old, new))
    if isinstance(ours, np.ndarray) and not np.array_equal(ours, theirs):
        raise RequestError(
            f"The two models read {path} in different ways, as when only one turns it upright.",
            "Save the images upright, with no EXIF orientation.",
        )


def _some(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:5])) + f" and {len(names) - 5} more" * (len(names) > 5)
