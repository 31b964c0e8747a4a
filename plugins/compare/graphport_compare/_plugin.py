"""Declares ``compare``, with its options."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from graphport.plugin import Argument, Command, Options, deferred, hookimpl, option

GRAPHPORT_API = 1


class CompareOptions(Options):
    commands = ("compare",)

    max_drop: float = option(
        1.0,
        "Points of the task's metric by which the new model may be worse.",
        metavar="POINTS",
        ge=0,
    )
    page: Path = option(
        Path("comparison.html"),
        "The page to write. It shows the images on which the models differ most.",
        metavar="FILE",
    )
    threads: int | None = option(None, "Number of CPU threads for each model.", metavar="N", ge=1)


@hookimpl
def graphport_commands() -> Iterator[Command]:
    yield Command(
        name="compare",
        summary="Check that a new bundle is no worse than an old one.",
        options=(CompareOptions,),
        arguments=(
            Argument("old", "The bundle to compare with, such as the one in production."),
            Argument("new", "A bundle of the same task, with the same classes."),
        ),
        main=deferred("graphport_compare._command:main"),
    )
