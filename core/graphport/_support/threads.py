"""Working on two inputs at once. A small model keeps one core busy far better than two."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")
#: More would wait for Python's lock, and each holds a model's intermediate tensors.
_WORKERS = 2
#: In seconds. A source such as a camera may never give its next item.
_LAST_READ = 2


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


def read_ahead(items: Iterable[T], most: int) -> Generator[list[T], None, None]:
    """The ``items`` in groups of up to ``most``, which another thread reads meanwhile.

    A group holds what is ready, so a slow source does not wait for a full one.
    """
    ready: list[T] = []
    ended: list[BaseException | None] = []
    changed = threading.Condition()

    def read() -> None:
        failure = None
        try:
            for item in items:
                with changed:
                    ready.append(item)
                    changed.notify()
                    changed.wait_for(lambda: ended or len(ready) < most)
                    if ended:
                        return
        except BaseException as error:
            failure = error
        with changed:
            ended.append(failure)
            changed.notify()

    reader = threading.Thread(target=copy_context().run, args=(read,), daemon=True)
    reader.start()
    try:
        while True:
            with changed:
                changed.wait_for(lambda: ready or ended)
                group, ready[:] = ready[:], []
                changed.notify()
            if not group:
                break
            yield group
        if ended[0]:
            raise ended[0]
    finally:
        with changed:
            ended.append(None)
            changed.notify()
        reader.join(_LAST_READ)


def threads_per_call() -> int:
    """How many threads a runner should have that is called by ``in_parallel``."""
    return max(_cores() // _WORKERS, 1)


def _cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1
