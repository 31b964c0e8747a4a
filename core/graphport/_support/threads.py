"""Working on two inputs at once. A small model keeps one core busy far better than two."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")
#: More would wait for Python's lock, and each holds a model's intermediate tensors.
_WORKERS = 2


def in_parallel(function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Like ``map``, with two calls of ``function`` at a time. It must start no stage.

    ``items`` are read in the caller's thread, and only a few ahead.
    """
    pending: deque[Future[R]] = deque()
    with ThreadPoolExecutor(min(_WORKERS, _cores())) as pool:
        for item in items:
            pending.append(pool.submit(copy_context().run, function, item))
            if len(pending) > 2 * _WORKERS:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def threads_per_call() -> int:
    """How many threads a runner should have that is called by ``in_parallel``."""
    return max(_cores() // _WORKERS, 1)


def _cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1
