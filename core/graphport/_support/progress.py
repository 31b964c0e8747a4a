"""Stages, progress and notes: how running work tells whoever is watching."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from graphport._support.errors import GraphportError, explain

T = TypeVar("T")
_log = logging.getLogger("graphport")


class Observer:
    """Hears about running work. This one logs, and the command line has its own."""

    def stage_started(self, label: str, slow: bool) -> None:
        _log.info("%s", label)

    def stage_ended(self) -> None:
        pass

    def advanced(self, done: int, total: int) -> None:
        pass

    def noted(self, text: str) -> None:
        _log.warning("%s", text)

    def record(self, key: str, value: object) -> None:
        """Write down what the supervisor must know if this process dies."""


observer: ContextVar[Observer] = ContextVar("observer", default=Observer())  # noqa: B039
_notes: ContextVar[list[str] | None] = ContextVar("notes", default=None)


@contextmanager
def stage(name: str, subject: str | None = None, *, slow: bool = False) -> Iterator[None]:
    """Name a piece of work, and turn whatever it raises into an error that has that name.

    Args:
        name: What is done, such as "compile".
        subject: What it is done with, such as a backend's name.
        slow: Whether the user is shown that it runs.
    """
    label = f"{name} ({subject})" if subject else name
    observer.get().stage_started(label, slow)
    try:
        yield
    except GraphportError as error:
        error.stage = error.stage or label
        raise
    except BrokenPipeError:  # the reader has left; that is no stage's fault
        raise
    except (Exception, SystemExit) as error:
        wrapped = explain(error)
        wrapped.stage = label
        raise wrapped from error
    finally:
        observer.get().stage_ended()


def track(items: Sequence[T]) -> Iterator[T]:
    """Iterate over ``items``, and show how far the current stage has come."""
    for done, item in enumerate(items):
        observer.get().advanced(done, len(items))
        yield item
    observer.get().advanced(len(items), len(items))


def note(text: str, *, keep: bool = True) -> None:
    """Tell the user ``text``, once. With ``keep``, a conversion also stores it in the manifest."""
    if keep and (notes := _notes.get()) is not None:
        if text in notes:
            return
        notes.append(text)
    observer.get().noted(text)


@contextmanager
def collect_notes() -> Iterator[list[str]]:
    """Give a list of the notes that are made meanwhile. An outer collection gets them as well."""
    notes: list[str] = []
    token = _notes.set(notes)
    try:
        yield notes
    finally:
        _notes.reset(token)
        if (outer := _notes.get()) is not None:
            outer.extend(text for text in notes if text not in outer)
