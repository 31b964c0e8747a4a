"""Errors that carry a cause, a next step and an exit status."""

from __future__ import annotations

import errno
from typing import Any, ClassVar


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
        return GraphportError(
            f"{error.strerror}{place}.", "Check the path, its rights and the disk."
        )
    return GraphportError(brief(error), "Run again with --debug for the traceback.")
