"""Choosing the inputs to calibrate with, and the holdout, which calibration must not see."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from graphport import Bundle, VerificationError
from graphport.plugin import (
    Adapter,
    CalibrationFormat,
    Conversion,
    Registry,
    Request,
    RequestError,
    Task,
    Tensors,
    in_parallel,
    load_plugins,
    note,
    readable,
    track,
)
from graphport_quantize._copies import CopyDetector, Signature
from graphport_quantize._stored import Stream, read_stored
from graphport_quantize.accuracy import MOST_IN_HOLDOUT, USUALLY_ENOUGH
from graphport_quantize.options import SampleOptions

__all__ = ["split", "store_samples"]

T = TypeVar("T")
_FEWEST_INPUTS = 8
_FEWEST_IN_HOLDOUT = 4
_USUAL_COUNT = 100
_MOST_FOR_A_COMPILER = 1000
# Telling which inputs are among stored samples means reading each.
_MOST_READ = 1000
_OR_UNCHECKED = "--no-verify converts without measuring the loss."


@dataclass(frozen=True)
class Samples:
    #: Feeds of the raw network, one sample each, made as they are read.
    calibration: Sequence[Tensors]
    #: What to measure on, as ``Adapter.prepare`` takes it, in seeded order: files, or where there
    #: are only stored samples, inputs made from the ones that were held out.
    holdout: Sequence[Any] = ()


def user_inputs(conversion: Conversion, adapter: Adapter) -> Sequence[Path]:
    """The files that the options name, or else those of the source's validation set."""
    return adapter.user_inputs(conversion.request, conversion.model.validation_sets)


def split(
    paths: Sequence[Path], request: Request, adapter: Adapter
) -> tuple[list[Path], list[Path]]:
    """The ``paths`` to calibrate with, and the holdout, by the options of ``request``.

    ``adapter`` reads them. Copies and unreadable files are left out.
    """
    options = request.read(SampleOptions)
    feeds = _feeds(adapter, _shuffled(paths, options.seed))
    used = _distinct(feeds, CopyDetector(), (options.count or _USUAL_COUNT) + MOST_IN_HOLDOUT)
    return _split(used, options, adapter.item_name)


def too_few_to_split(paths: Sequence[Path], adapter: Adapter) -> list[Path] | None:
    """The different files among these, or None if there are enough of them for ``split``."""
    found = _distinct(_feeds(adapter, paths), CopyDetector(), _FEWEST_INPUTS)
    return found if len(found) < _FEWEST_INPUTS else None


def _feeds(adapter: Adapter, paths: Sequence[Path]) -> Iterable[tuple[Path, Tensors]]:
    return readable(lambda path: adapter.network_feed(adapter.prepare(path)), track(paths))


def _first_readable(adapter: Adapter, paths: Iterable[Path], count: int | None) -> list[Path]:
    return [path for path, _ in islice(readable(adapter.read, paths), count)]


def gather(
    registry: Registry,
    conversion: Conversion,
    adapter: Adapter,
    *,
    hold_out: bool,
    most: int | None = _MOST_FOR_A_COMPILER,
) -> Samples:
    """Without ``hold_out`` the samples keep their order, and ``most`` is the default count."""
    options = conversion.request.read(SampleOptions)
    paths = user_inputs(conversion, adapter) if hold_out or not options.calibration else ()

    def feeds(chosen: Sequence[Path]) -> Stream[Tensors]:
        return Stream(lambda path: adapter.network_feed(adapter.prepare(path)), chosen)

    if not options.calibration:
        if not paths:
            raise _no_inputs(conversion, adapter)
        if not hold_out:
            chosen = _choose(paths, options, most, partial(_first_readable, adapter))
            return Samples(feeds(chosen))
        chosen, holdout = split(paths, conversion.request, adapter)
        return Samples(feeds(chosen), holdout)

    stored = read_stored(registry, options.calibration, conversion.plan)
    adapter.item_for(stored[0])  # which refuses values that no input could have led to
    if hold_out and not paths:
        enough = _shuffled(range(len(stored)), options.seed)[: (options.count or 0) + _MOST_READ]
        places = _distinct(
            ((place, stored[place]) for place in track(enough)), CopyDetector(), None
        )
        used, spare = _split(places, options, "sample")
        items = Stream(lambda index: adapter.item_for(stored[index]), spare)
        return Samples(Stream(stored.__getitem__, used), holdout=items)
    calibration = Stream(stored.__getitem__, _choose(range(len(stored)), options, most))
    if not hold_out:
        return Samples(calibration)
    seen = CopyDetector()
    for feed in calibration:
        seen.add(Signature(feed))
    holdout = _distinct(_feeds(adapter, _shuffled(paths, options.seed)), seen, MOST_IN_HOLDOUT)
    if len(holdout) < _FEWEST_IN_HOLDOUT:
        raise VerificationError(
            f"Only {len(holdout)} different {adapter.item_name}s are not in {options.calibration}, "
            "which is too few to measure the loss on.",
            f"Give about {USUALLY_ENOUGH} other {adapter.item_name}s, or use part of the stored "
            f"samples with --count. {_OR_UNCHECKED}",
        )
    return Samples(calibration, holdout)


def _no_inputs(conversion: Conversion, adapter: Adapter) -> RequestError:
    places = [each.listing or each.folder for each in conversion.model.validation_sets]
    absent = f" The source's validation set was not found ({places[0]})." if places else ""
    return RequestError(
        f"Calibration needs {adapter.item_name}s, and none were given.{absent}",
        "Give --images with a folder of typical ones (no labels are needed), "
        "or --calibration with stored samples.",
    )


def _choose(
    items: Sequence[T],
    options: SampleOptions,
    most: int | None,
    first: Callable[[Iterable[T], int | None], Iterable[T]] = islice,
) -> list[T]:
    if options.count and options.count > len(items):
        note(f"{options.count} samples were asked for, and there are {len(items)}. All are used.")
    if not options.count and most and len(items) > most:
        note(f"{most} of {len(items)} samples are used. --count sets another number.")
    order = _shuffled(items, options.seed)
    places = {item: place for place, item in enumerate(items)}
    return sorted(first(track(order), options.count or most), key=places.__getitem__)


def _split(items: Sequence[T], options: SampleOptions, noun: str) -> tuple[list[T], list[T]]:
    if len(items) < _FEWEST_INPUTS:
        raise VerificationError(
            f"Too few {noun}s: {len(items)} different ones are not enough to calibrate with "
            "some and to measure the loss on the others.",
            f"Give {USUALLY_ENOUGH} or more typical {noun}s. {_OR_UNCHECKED}",
        )
    count = options.count or min(-(-len(items) // 3), _USUAL_COUNT)
    if len(items) - count < _FEWEST_IN_HOLDOUT:
        raise RequestError(
            f"--count {count} leaves too few of the {len(items)} different {noun}s "
            "to measure the loss on.",
            f"Give more {noun}s, or a --count of at most {len(items) - _FEWEST_IN_HOLDOUT}.",
        )
    return list(items[:count]), list(items[count:])


def _shuffled(items: Sequence[T], seed: int) -> list[T]:
    draw = random.Random(seed).random  # the one method whose values Python promises to keep
    return sorted(items, key=lambda _: draw())


def _distinct(feeds: Iterable[tuple[T, Tensors]], seen: CopyDetector, most: int | None) -> list[T]:
    """A copy on the other side of the split would have been seen after all."""
    items, copies = [], 0
    for item, feed in in_parallel(lambda each: (each[0], Signature(each[1])), feeds):
        if seen.is_new(feed):
            items.append(item)
        else:
            copies += 1
        if len(items) == most:
            break
    if copies:
        note(
            f"Left out {copies} of {len(items) + copies} inputs as copies or near copies of others."
        )
    return items


def store_samples(bundle: Bundle, conversion: Conversion, format: str, name: str) -> None:
    """Write the samples that ``conversion`` calibrates with, as a script's further file.

    The file gets the ``name`` beside the model of ``bundle``, and the calibration ``format``.
    """
    registry, model, plan = load_plugins(), conversion.model, conversion.plan
    adapter = registry.get(Task, model.task).adapter(plan.description, model.labels, Request())
    adapter.use_assets(bundle.asset)
    # The inputs were split if, and only if, the loss was then measured.
    hold_out = bool(bundle.manifest.budget and bundle.manifest.budget.measurements)
    samples = gather(registry, conversion, adapter, hold_out=hold_out).calibration
    bundle.file(name).parent.mkdir(parents=True, exist_ok=True)
    registry.get(CalibrationFormat, format).write(bundle.file(name), samples, plan.inputs)
