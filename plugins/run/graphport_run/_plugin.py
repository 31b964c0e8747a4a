"""Declares the commands."""

from __future__ import annotations

from collections.abc import Iterator

from graphport.plugin import Argument, Command, deferred, hookimpl

GRAPHPORT_API = 1
_BUNDLE = Argument("bundle", "A folder that a conversion wrote.")


@hookimpl
def graphport_commands() -> Iterator[Command]:
    yield Command(
        name="run",
        summary="Predict with a bundle.",
        examples=("run out photo.jpg --draw drawn",),
        inherits="bundle",
        arguments=(_BUNDLE, Argument("inputs", "Files, or folders of them.", many=True)),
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
        inherits="bundle",
        arguments=(_BUNDLE,),
        main=deferred("graphport_run._commands:evaluate"),
    )
