"""Declares ``client`` and ``deepstream``, with their options."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from graphport.plugin import Argument, Command, Options, deferred, hookimpl, option

GRAPHPORT_API = 1

_ARGUMENTS = (
    Argument("bundle", "A folder that a conversion wrote."),
    Argument(
        "output",
        "The folder to write. Default: beside the bundle.",
        flags=("--output", "-o"),
        metavar="DIR",
        required=False,
    ),
)


class FolderOptions(Options):
    commands = ("client", "deepstream")

    replace: bool = option(False, "Replace files in that folder that differ from the new ones.")


class ClientOptions(Options):
    commands = ("client",)

    language: Literal["python", "cpp", "javascript"] = option("python", "The program's language.")
    backend: str | None = option(
        None, "The bundle's backend to use. Default: the first with that language.", metavar="NAME"
    )
    images: tuple[Path, ...] = option(
        (), "Your own images. Up to 20 are copied into the self-test.", metavar="PATH"
    )


@hookimpl
def graphport_commands() -> Iterator[Command]:
    yield Command(
        name="client",
        summary="Write a program that runs a bundle without graphport.",
        examples=("client out --language cpp -o app",),
        options=(ClientOptions, FolderOptions),
        arguments=_ARGUMENTS,
        main=deferred("graphport_client._client:main"),
    )
    yield Command(
        name="deepstream",
        summary="Write a config and a box parser that run a detector in DeepStream.",
        options=(FolderOptions,),
        arguments=_ARGUMENTS,
        main=deferred("graphport_client._deepstream:main"),
    )
