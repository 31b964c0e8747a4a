"""What running work tells the user: errors with a cause and a next step, stages and notes."""

import errno
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ClassVar, TypeVar

from graphport._support.progress import Count

T = TypeVar("T")
_log = logging.getLogger("graphport")


class GraphportError(Exception):
    """Base of every error that graphport reports. By itself, it means that a stage failed.

    Args:
        cause: What went wrong.
        fix: What the user can do next.
    """

    exit_status: ClassVar[int] = 1

    def __init__(self, cause: str, fix: str = "") -> None:
        super().__init__(cause, fix)
        self.cause = cause
        self.fix = fix
        # Filled in by the stage that the error passes through first.
        self.stage: str | None = None

    def __str__(self) -> str:
        where = f"{self.stage}: " if self.stage else ""
        return f"{where}{self.cause}\n{self.fix}".rstrip()

    def to_json(self) -> dict[str, Any]:
        """What ``--json`` prints for a command that failed."""
        fields = {"stage": self.stage, "cause": self.cause, "fix": self.fix}
        return {"error": {**fields, "exit_status": self.exit_status}}


class VerificationError(GraphportError):
    """A check did not hold."""

    #: Each ``Check`` of the step that failed, those that passed too.
    checks: tuple[Any, ...] = ()


class RequestError(GraphportError):
    """The request or an input is wrong."""

    exit_status = 2


class UnavailableError(GraphportError):
    """Something that is needed is not installed or not present."""

    exit_status = 3


def brief(error: BaseException, limit: int = 400) -> str:
    """A library's ``error`` on one line, cut at ``limit``: some messages hold whole graphs."""
    text = " ".join(str(error).split())
    if len(text) > limit:
        text = text[:limit] + " ..."
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def explain(error: BaseException) -> GraphportError:
    """The ``GraphportError`` to report for any ``error``. One of ours stands as it is."""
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
        cause = f"{error.strerror}{place}."
        return GraphportError(cause, "Check the path, its permissions and the disk.")
    return GraphportError(brief(error), "Run again with --debug for the traceback.")


class Observer:
    """Hears about running work. This one logs, and the command line has its own."""

    def stage_started(self, label: str, slow: bool) -> None:
        _log.info("%s", label)

    def stage_ended(self) -> None:
        pass

    def advanced(self, count: Count) -> None:
        pass

    def count_ended(self, count: Count) -> None:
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


def track(
    items: Sequence[T], unit: str = "", weights: Sequence[float] | None = None
) -> Iterator[T]:
    """Iterate over ``items``, and show how far the current stage has come and the time left.

    Args:
        items: The work.
        unit: What is counted, in the plural, such as "images".
        weights: The cost of each item on any scale, such as its pixels, if they differ much.
    """
    count, listener = Count(len(items), unit, weights), observer.get()
    try:
        for item in items:
            listener.advanced(count)
            yield item
            count.advance()
    finally:
        listener.count_ended(count)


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
