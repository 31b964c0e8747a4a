"""A sequence that holds none of its values."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, overload

T = TypeVar("T")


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
