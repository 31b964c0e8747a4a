"""Declares the commands."""

from __future__ import annotations

from collections.abc import Iterator

from graphport.plugin import Argument, Command, Options, deferred, hookimpl, option

GRAPHPORT_API = 1
_BUNDLE = Argument("bundle", "A folder that a conversion wrote.")


class GateOptions(Options):
    everyday = ("at_least",)
    commands = ("eval",)

    at_least: tuple[str, ...] = option(
        (), "Exit with 1 if a metric is below this, as in AP=30.", metavar="METRIC=POINTS"
    )
    at_most: tuple[str, ...] = option(
        (), "The same for an error that is above this, as in AbsRel=10.", metavar="METRIC=POINTS"
    )


@hookimpl
def graphport_commands() -> Iterator[Command]:
    yield Command(
        name="run",
        summary="Predict with a bundle.",
        examples=("run out photo.jpg --draw drawn",),
        inherits="bundle",
        arguments=(
            _BUNDLE,
            Argument("inputs", "Images, videos or arrays, or folders of them.", many=True),
        ),
        main=deferred("graphport_run._commands:run"),
    )
    yield Command(
        name="verify",
        summary="Check a bundle on this machine, against the source's results that it keeps.",
        inherits="bundle",
        arguments=(_BUNDLE,),
        main=deferred("graphport_run._commands:verify"),
    )
    yield Command(
        name="eval",
        summary="Score a bundle on labelled data.",
        options=(GateOptions,),
        inherits="bundle",
        arguments=(_BUNDLE,),
        main=deferred("graphport_run._commands:evaluate"),
    )
