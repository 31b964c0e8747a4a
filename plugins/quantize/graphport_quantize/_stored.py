"""Reading stored samples back one at a time, in whichever format they are."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar, overload

import numpy as np

from graphport.plugin import (
    CalibrationFormat,
    GraphportError,
    Plan,
    Registry,
    RequestError,
    Tensors,
    TensorSpec,
    brief,
)

T = TypeVar("T")
_MAKE_ANEW = "Make it with the `dataset` command, from this model and at this size."


class Stream(Sequence[T]):
    """``make(key)`` for each key, made anew at each reading, so that memory stays flat."""

    def __init__(self, make: Callable[[Any], T], keys: Sequence[Any]) -> None:
        self._make = make
        self._keys = keys

    def __len__(self) -> int:
        return len(self._keys)

    def __iter__(self) -> Iterator[T]:  # the inherited one would take any IndexError for the end
        return map(self._make, self._keys)

    @overload
    def __getitem__(self, index: int) -> T: ...

    @overload
    def __getitem__(self, index: slice) -> Stream[T]: ...

    def __getitem__(self, index: int | slice) -> T | Stream[T]:
        if isinstance(index, slice):
            return Stream(self._make, self._keys[index])
        return self._make(self._keys[index])


def read_stored(registry: Registry, path: Path, plan: Plan) -> Stream[Tensors]:
    if not path.exists():
        raise RequestError(f"There is no file or folder {path}.", "Check the path.")
    formats = registry.all(CalibrationFormat)
    layout = next((each for each in formats if each.recognises(path)), None)
    if layout is None:
        known = "".join(f"\n  {each.name}: {each.summary}" for each in formats)
        raise RequestError(
            f"{path} is not a calibration set, or is damaged.", f"These layouts are read:{known}"
        )
    readers = layout.read(path, plan.inputs)
    if not readers:
        raise RequestError(f"{path} holds no samples.", _MAKE_ANEW)
    lead = plan.inputs[0]
    shape = np.shape(_read(readers[0], f"Sample 0 of {path}").get(lead.name, ()))
    rows = max(shape[0], 1) if plan.batch and len(shape) == len(lead.shape) else 1

    def sample(place: int) -> Tensors:
        """Whole batches, as a compiler of a fixed batch gets them, are taken apart again."""
        index, row = divmod(place, rows)
        which = f"Sample {index} of {path}"
        feed = _checked(_read(readers[index], which), plan, rows, which)
        return feed if rows == 1 else {name: each[row : row + 1] for name, each in feed.items()}

    sample(0)  # a set for another model fails before the long work starts
    return Stream(sample, range(len(readers) * rows))


def _read(read: Callable[[], Tensors], which: str) -> Tensors:
    try:
        return read()
    except (GraphportError, MemoryError):
        raise
    except Exception as error:  # each format's library has errors of its own for a damaged file
        raise RequestError(f"{which} cannot be read. {brief(error)}", _MAKE_ANEW) from error


def _checked(stored: Tensors, plan: Plan, rows: int, which: str) -> Tensors:
    names = [spec.name for spec in plan.inputs]
    if set(stored) != set(names):
        raise RequestError(
            f"{which} has the inputs {', '.join(stored) or 'none'}, "
            f"and the model takes {', '.join(names)}.",
            _MAKE_ANEW,
        )
    sample = {}
    for spec in plan.inputs:
        array = stored[spec.name]
        one = spec.model_copy(update={"shape": (rows, *spec.shape[1:])}) if plan.batch else spec
        if not (_fits(array.shape, one, plan) and np.can_cast(array.dtype, one.dtype, "same_kind")):
            raise RequestError(
                f"{which} is {array.dtype} {list(array.shape)}, and the model takes {one}.",
                _MAKE_ANEW,
            )
        sample[spec.name] = array.astype(spec.dtype, copy=False)
        if not np.isfinite(sample[spec.name]).all():
            raise RequestError(f"{which} holds NaN or infinity.", _MAKE_ANEW)
    return sample


def _fits(shape: tuple[int, ...], spec: TensorSpec, plan: Plan) -> bool:
    return len(shape) == len(spec.shape) and all(
        length == (plan.axes[dim].extent.clamp(length) if isinstance(dim, str) else dim)
        for dim, length in zip(spec.shape, shape, strict=True)
    )
