"""Stages, progress and notes: how running work tells whoever is watching."""

from __future__ import annotations

import errno
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from graphport._errors import GraphportError, UnavailableError, brief

T = TypeVar("T")
_log = logging.getLogger("graphport")


class Observer:
    """Hears about running work. This one logs; the command line has its own."""

    def stage_started(self, name: str) -> None:
        _log.info("%s", name)

    def stage_ended(self, name: str) -> None:
        pass

    def advanced(self, done: int, total: int) -> None:
        pass

    def noted(self, text: str) -> None:
        _log.warning("%s", text)

    def loading_plugin(self, name: str | None) -> None:
        """Told of each plugin as it is imported, should that end the process, and then None."""

    def works_on(self, target: str) -> None:
        """Told of each path whose workspaces are to be swept up should the process die."""


observer: ContextVar[Observer] = ContextVar("observer", default=Observer())  # noqa: B039
_notes: ContextVar[list[str] | None] = ContextVar("notes", default=None)


@contextmanager
def stage(name: str, record: str | None = None) -> Iterator[None]:
    """Name a piece of work, and turn whatever it raises into an error that has that name."""
    label = f"{name} ({record})" if record else name
    observer.get().stage_started(label)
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
        observer.get().stage_ended(label)


def explain(error: BaseException) -> GraphportError:
    """The error to report for an exception. One of ours stands as it is."""
    if isinstance(error, GraphportError):
        return error
    if isinstance(error, ImportError):
        return UnavailableError(
            f"A library cannot be imported. {brief(error)}",
            "The `doctor` command gives the line that installs it.",
        )
    if isinstance(error, MemoryError):
        return GraphportError("Memory ran out.", "Try a smaller size or batch.")
    if isinstance(error, OSError) and error.strerror:
        place = f": {error.filename}" if error.filename else ""
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return GraphportError(
                f"The disk is full{place}.",
                "Make room where the output goes, and in the temporary folder (TMPDIR).",
            )
        return GraphportError(
            f"{error.strerror}{place}.", "Check the path, its rights and the disk."
        )
    return GraphportError(brief(error), "Run again with --debug for the traceback.")


def track(items: Sequence[T]) -> Iterator[T]:
    """Iterate, and show how far the current stage has come."""
    for done, item in enumerate(items):
        observer.get().advanced(done, len(items))
        yield item
    observer.get().advanced(len(items), len(items))


def note(text: str) -> None:
    """Tell the user of an assumption or a limit. A conversion also keeps it in the manifest."""
    notes = _notes.get()
    if notes is not None:
        if text in notes:
            return
        notes.append(text)
    observer.get().noted(text)


@contextmanager
def collect_notes() -> Iterator[list[str]]:
    """The notes that are made meanwhile. An outer collection gets them as well."""
    notes: list[str] = []
    token = _notes.set(notes)
    try:
        yield notes
    finally:
        _notes.reset(token)
        if (outer := _notes.get()) is not None:
            outer.extend(text for text in notes if text not in outer)


@contextmanager
def silence() -> Iterator[None]:
    """For work that is done a second time, and whose stages and notes have been told."""
    tokens = observer.set(_Deaf()), _notes.set(None)
    try:
        yield
    finally:
        observer.reset(tokens[0])
        _notes.reset(tokens[1])


class _Deaf(Observer):
    def stage_started(self, name: str) -> None:
        pass

    def noted(self, text: str) -> None:
        pass
