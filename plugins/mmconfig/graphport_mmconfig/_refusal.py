"""Why a config is not read, and where."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from graphport.plugin import RequestError, brief


class RefusalError(Exception):
    """A fault in a config. Whoever knows the line fills it in on the way up."""

    def __init__(
        self, cause: str, fix: str = "Correct the config.", line: int | None = None
    ) -> None:
        super().__init__(cause)
        self.cause = cause
        self.fix = fix
        self.line = line


class NotDataError(RefusalError):
    """Python that the reader does not interpret: the one fault that executing may cure."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"{what} cannot be read as data",
            "Write the value out, or pass --trust-config to execute the config if you trust it.",
        )


def as_refusal(error: BaseException, line: int | None) -> RefusalError:
    """The refusal for whatever a config's own operation raised. The innermost line wins."""
    if isinstance(error, RefusalError):
        error.line = error.line or line
        return error
    if isinstance(error, RecursionError):
        return RefusalError("this is nested too deeply", "Write it in simpler steps.", line)
    return RefusalError(brief(error).rstrip("."), line=line)


@contextmanager
def at_line(line: int | None) -> Iterator[None]:
    """Give this line to a refusal that has none."""
    try:
        yield
    except RefusalError as refusal:
        refusal.line = refusal.line or line
        raise


@contextmanager
def reported_for(name: str) -> Iterator[None]:
    """Turn a refusal into the error that the user sees."""
    try:
        yield
    except (RefusalError, RecursionError) as error:
        refusal = as_refusal(error, None)
        raise RequestError(f"{place(name, refusal.line)}: {refusal.cause}.", refusal.fix) from error


def place(name: str, line: int | None) -> str:
    return f"{name}, line {line}" if line else name
