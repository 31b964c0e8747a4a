"""Where the jobs of ``batch`` run."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from graphport.plugin._options import Options, Request, option
from graphport.plugin._records import Record


class BatchOptions(Options):
    commands = ("batch",)

    executor: str = option("local", "Where the jobs run.", metavar="NAME")
    workers: int | None = option(
        None,
        "Jobs to run at a time on this machine. Default: half the cores, and at most 4.",
        metavar="N",
        ge=1,
    )
    force: bool = option(False, "Also run the jobs that are done.")
    dry_run: bool = option(False, "Check the recipe, list its jobs, and run none.")
    trust_recipe: bool = option(False, "Let the recipe set options that run code.")


class Job(Protocol):
    """One conversion. It can be pickled, and needs its files at the same paths wherever it runs."""

    @property
    def name(self) -> str: ...

    @property
    def needs_gpu(self) -> bool: ...

    def __call__(self) -> object:
        """Converts, in a process of its own. A failure is an outcome too, and is not raised."""


@dataclass(frozen=True, kw_only=True)
class Executor(Record):
    #: Gets the jobs, the number to run at a time on this machine, and the request. It gives each
    #: job as it ends, with what calling it returned, or the exception that kept it from returning.
    run: Callable[[Sequence[Job], int, Request], Iterable[tuple[Job, object]]]
