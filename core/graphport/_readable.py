"""Going through a user's inputs, of which one may be broken."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from graphport._errors import RequestError
from graphport._progress import note

T = TypeVar("T")


def readable(read: Callable[[Path], T], paths: Iterable[Path]) -> Iterator[tuple[Path, T]]:
    """Each path with what ``read`` makes of it. One that it refuses is noted, and left out.

    If it refuses them all, the first refusal is raised.
    """
    refusals: list[RequestError] = []
    some_read = False
    for path in paths:
        try:
            item = read(path)
        except RequestError as error:
            refusals.append(RequestError(error.cause, error.fix))  # without the frames it holds
            if str(path) not in error.cause:
                refusals[-1] = RequestError(f"{path}: {error.cause}", error.fix)
        else:
            some_read = True
            _tell(refusals)
            yield path, item
    if refusals and not some_read:
        raise refusals[0]
    _tell(refusals)


def _tell(refusals: list[RequestError]) -> None:
    for error in refusals:
        note(f"{error.cause} It is left out.")
    refusals.clear()
