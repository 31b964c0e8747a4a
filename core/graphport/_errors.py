"""Errors that carry a cause, a next step and an exit status."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from graphport.plugin._data import Check


class GraphportError(Exception):
    """Base of every error that graphport reports. By itself: a stage failed."""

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


class VerificationError(GraphportError):
    """A check did not hold."""

    #: The checks of the step that failed, those that passed too.
    checks: tuple[Check, ...] = ()


class RequestError(GraphportError):
    """The request or an input is wrong."""

    exit_status = 2


class UnavailableError(GraphportError):
    """Something that is needed is not installed or not present."""

    exit_status = 3


def brief(error: BaseException, limit: int = 400) -> str:
    """A foreign exception on one line. Some libraries put whole graphs into their messages."""
    text = " ".join(str(error).split())
    if len(text) > limit:
        text = text[:limit] + " ..."
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
