"""Declares the ``batch`` command, and the executor for this machine."""

from __future__ import annotations

from collections.abc import Iterator

from graphport.plugin import Argument, Command, Executor, Options, deferred, hookimpl, option

GRAPHPORT_API = 1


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


@hookimpl
def graphport_commands() -> Iterator[Command]:
    recipe = Argument("recipe", "A TOML file with the options of one conversion, or of many.")
    yield Command(
        name="batch",
        summary="Do the conversions that a recipe lists.",
        options=(BatchOptions,),
        arguments=(recipe,),
        suffix=".toml",
        main=deferred("graphport_batch._command:main"),
    )


@hookimpl
def graphport_executors() -> Iterator[Executor]:
    run = deferred("graphport_batch._command:run_here")
    yield Executor(name="local", summary="processes on this machine", run=run)
